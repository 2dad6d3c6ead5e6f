"""Turns logits into tokens and logprobs, with the same draw on any batch, rank and device."""

# First: it checks torch's version before anything loads the extension.
from samedraw._extension import Info, __version__, info

# isort: split
from samedraw import dp, transformers
from samedraw.explain import Explanation, explain
from samedraw.lists import Lists, TokenLogprobs
from samedraw.output import FlatLogprobs, KeptSets, LogprobsTensors, Output
from samedraw.params import SamplingParams
from samedraw.runner import Batch, Runner
from samedraw.sampling import sample
from samedraw.scoring import Scores, score

__all__ = [
    "Batch",
    "Explanation",
    "FlatLogprobs",
    "Info",
    "KeptSets",
    "Lists",
    "LogprobsTensors",
    "Output",
    "Runner",
    "SamplingParams",
    "Scores",
    "TokenLogprobs",
    "__version__",
    "dp",
    "explain",
    "info",
    "sample",
    "score",
    "transformers",
]
