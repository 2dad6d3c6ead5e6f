"""Custom logit processors. A request sends only their names, so the server imports this module."""

import math

from sglang.srt.sampling.custom_logit_processor import (
    CustomLogitProcessor,
    output_ids_with_uncommitted,
)


class NoRepeats(CustomLogitProcessor):
    """What `no_repeat_ngram_size=1` does. It does not tell SGLang that it can read drafts."""

    def __call__(self, logits, params):
        for row, given in zip(logits, params, strict=True):
            req = given["__req__"]
            row[[*req.origin_input_ids, *output_ids_with_uncommitted(req, given)]] = -math.inf
        return logits


class NoRepeatsAmongDrafts(NoRepeats):
    supports_uncommitted_output_ids = True
