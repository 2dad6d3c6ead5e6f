"""Sample with samedraw inside transformers' `generate`.

    model.generate(**inputs, custom_generate=samedraw.transformers.generate)

transformers keeps its own loop, and with it caches, compilation, encoders and `streamer`. That loop
is run greedily, over a logits processor that draws with samedraw and gives the drawn token the top
score.
"""

import importlib.util

from samedraw._extension import sampling_device
from samedraw.transformers import call, whisper
from samedraw.transformers.loop import generate
from samedraw.transformers.padded import PaddedLogprobs

__all__ = ["PaddedLogprobs", "generate", "sampling_device"]

if importlib.util.find_spec("transformers") is not None:
    call.install(generate)
    whisper.install(generate)
