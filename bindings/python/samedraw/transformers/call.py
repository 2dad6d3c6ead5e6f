"""Hands the loop what `model.generate` knows and does not pass to a custom one.

- `streamer`, `synced_gpus` and `tokenizer`. transformers still sends the prompt to the streamer,
  whose reader would then wait forever for the rest.
- The settings that were stated. The loop's config has them merged with transformers' defaults.

transformers has no hook for either, so `install` wraps the two methods that drop them. The wrappers
change nothing in a call that does not use samedraw's loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_LOOP_ARGUMENTS = ("streamer", "synced_gpus", "tokenizer")
_OUR_KEYWORDS = {"sampling_params", "sampling_tokenizer", "runner_options", "return_padded"}
# A keyword by which the first wrapper tells the second that the call is samedraw's.
_IS_OURS = "samedraw_loop"

Method = Callable[..., Any]


@dataclass
class Call:
    """A call of `model.generate`. It travels on that call's own copy of the generation config."""

    keywords: dict[str, Any]
    """The settings that were given as keywords."""
    stated: set[str]
    """The names of those, and of what the given config and the model's saved one set."""

    @staticmethod
    def of(config: Any) -> Call:
        call: Call | None = getattr(config, "_samedraw_call", None)
        if call is None:
            raise TypeError(
                "give samedraw.transformers.generate itself, or a functools.partial of it, to "
                "model.generate as custom_generate"
            )
        return call

    @staticmethod
    def attach(config: Any, model: Any, given_config: Any, kwargs: dict[str, Any]) -> None:
        """Note what was stated on `config`, which transformers has merged from the other three."""
        keywords = {k: v for k, v in kwargs.items() if v is not None and hasattr(config, k)}
        configs = (one for one in (given_config, model.generation_config) if one is not None)
        stated = {k for one in configs for k, v in vars(one).items() if v is not None}
        config._samedraw_call = Call(keywords, {*keywords, *stated})


def is_loop(custom_generate: object, loop: Method) -> bool:
    """Whether `custom_generate` is `loop`, or a partial of it."""
    return getattr(custom_generate, "func", custom_generate) is loop


def wraps_method(owner: type, name: str) -> Callable[[Method], None]:
    """Replace a method with the decorated function, which gets the original ahead of `self`."""

    def replace(wrapper: Method) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, method)

    return replace


def install(loop: Method) -> None:
    from transformers import GenerationMixin

    @wraps_method(GenerationMixin, "_extract_generation_mode_kwargs")
    def pass_arguments(
        original: Method, model: Any, custom_generate: Any, kwargs: Any, *rest: Any, **named: Any
    ) -> Any:
        if not is_loop(custom_generate, loop):
            return original(model, custom_generate, kwargs, *rest, **named)
        usual = original(model, None, kwargs, *rest, **named)  # What its own loop would get.
        own = original(model, custom_generate, kwargs, *rest, **named)
        kwargs[_IS_OURS] = True
        return own | {name: usual[name] for name in _LOOP_ARGUMENTS if name in usual}

    @wraps_method(GenerationMixin, "_prepare_generation_config")
    def note_settings(
        original: Method, model: Any, /, generation_config: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        is_ours = kwargs.pop(_IS_OURS, False)
        if kwargs.get("cache_implementation") == "paged" and kwargs.keys() & _OUR_KEYWORDS:
            raise ValueError("with cache_implementation='paged', transformers runs no custom loop")
        config, model_kwargs = original(model, generation_config, *rest, **kwargs)
        if is_ours and not hasattr(config, "_samedraw_call"):  # Whisper's outer call has done it.
            Call.attach(config, model, generation_config, kwargs)
        return config, model_kwargs
