"""Turns logits into tokens and logprobs, with the same draw on any batch, rank and device.

Each name is imported on first use, so that `samedraw --help` does not wait for torch.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("samedraw._C") is None:
    raise ImportError("samedraw's extension is not built. In its source folder, run: make build")

if TYPE_CHECKING:
    from samedraw import dp, text, transformers
    from samedraw._extension import Info, __version__, info
    from samedraw.errors import (
        CorruptDataError,
        DeviceUnavailableError,
        LimitError,
        ParameterError,
        ParameterTypeError,
        RunnerFullError,
    )
    from samedraw.explanation import Explanation, explain
    from samedraw.lists import Lists, TokenLogprobs
    from samedraw.output import FlatLogprobs, KeptSets, LogprobsTensors, Output
    from samedraw.params import SamplingParams
    from samedraw.runner import Batch, Runner
    from samedraw.sampling import sample
    from samedraw.scoring import Scores, score, score_hidden
    from samedraw.seeds import derive_seed
    from samedraw.watermark import Detection, Watermark

__all__ = [
    "Batch",
    "CorruptDataError",
    "Detection",
    "DeviceUnavailableError",
    "Explanation",
    "FlatLogprobs",
    "Info",
    "KeptSets",
    "LimitError",
    "Lists",
    "LogprobsTensors",
    "Output",
    "ParameterError",
    "ParameterTypeError",
    "Runner",
    "RunnerFullError",
    "SamplingParams",
    "Scores",
    "TokenLogprobs",
    "Watermark",
    "__version__",
    "derive_seed",
    "dp",
    "explain",
    "info",
    "sample",
    "score",
    "score_hidden",
    "text",
    "transformers",
]

_NAMES_BY_MODULE = {
    "_extension": ("Info", "__version__", "info"),
    "errors": (
        "CorruptDataError",
        "DeviceUnavailableError",
        "LimitError",
        "ParameterError",
        "ParameterTypeError",
        "RunnerFullError",
    ),
    "explanation": ("Explanation", "explain"),
    "lists": ("Lists", "TokenLogprobs"),
    "output": ("FlatLogprobs", "KeptSets", "LogprobsTensors", "Output"),
    "params": ("SamplingParams",),
    "runner": ("Batch", "Runner"),
    "sampling": ("sample",),
    "scoring": ("Scores", "score", "score_hidden"),
    "seeds": ("derive_seed",),
    "watermark": ("Detection", "Watermark"),
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}


if not TYPE_CHECKING:  # A type checker reads the imports above, and so catches a misspelt name.

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
            globals()[name] = getattr(module, name)
            return globals()[name]
        if not name.isidentifier() or importlib.util.find_spec(f"{__name__}.{name}") is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
