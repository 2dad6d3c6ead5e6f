"""The table of parameters in `samedraw/params.h`.

It is read from a copy that ci/write_parameters.py makes, because the extension needs torch, which
takes seconds to load, and the command's help needs only the table.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple


class Field(NamedTuple):
    """One parameter."""

    name: str
    kind: str
    """float, int, bool, token_ids, token_lists, prompt_ids, logit_bias, logprobs_mode,
    filter_order, repetition_detection, thinking_params, length_penalty or callables."""
    default: Any
    allowed: str
    help: str


FIELDS: dict[str, Field] = {
    row[0]: Field(*row) for row in json.loads(Path(__file__).with_suffix(".json").read_bytes())
}
