"""Hands the loop what `model.generate` knows and does not pass to a custom one.

- `streamer`, `synced_gpus` and `tokenizer`. transformers still sends the prompt to the streamer,
  whose reader would then wait forever for the rest.
- The settings that were stated. The loop's config has them merged with transformers' defaults.

transformers has no hook for either, so `install` wraps the two methods that drop them. It also
wraps `generate`, to refuse a paged cache, with which transformers would pass over the loop. The
wrappers change nothing in a call that does not use samedraw's loop.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from samedraw._adapter import hooks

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
    """The names of the settings in `keywords`, in the given config and in the model's saved one."""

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
        """Give a `Call` to `config`, which transformers has merged from the other arguments."""
        keywords = {k: v for k, v in kwargs.items() if v is not None and hasattr(config, k)}
        configs = (one for one in (given_config, model.generation_config) if one is not None)
        stated = {k for one in configs for k, v in vars(one).items() if v is not None}
        config._samedraw_call = Call(keywords, {*keywords, *stated})


def is_loop(custom_generate: object, loop: Method) -> bool:
    """Whether `custom_generate` is `loop`, or a partial of it."""
    return getattr(custom_generate, "func", custom_generate) is loop


def install(loop: Method) -> None:
    """Wrap the methods, for the calls whose `custom_generate` is `loop`."""
    from transformers import GenerationMixin

    def check_cache(original: Method, /, *args: Any, **kwargs: Any) -> Any:
        if is_loop(kwargs.get("custom_generate"), loop):
            _refuse_paged_cache(kwargs)
        return original(*args, **kwargs)

    def pass_arguments(
        original: Method, model: Any, custom_generate: Any, kwargs: Any, *rest: Any, **named: Any
    ) -> Any:
        if not is_loop(custom_generate, loop):
            return original(model, custom_generate, kwargs, *rest, **named)
        usual = original(model, None, kwargs, *rest, **named)  # For the stock loop.
        own = original(model, custom_generate, kwargs, *rest, **named)
        kwargs[_IS_OURS] = True
        return own | {name: usual[name] for name in _LOOP_ARGUMENTS if name in usual}

    def note_settings(
        original: Method, model: Any, /, generation_config: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        is_ours = kwargs.pop(_IS_OURS, False)
        # A call whose own arguments imported this module has the unwrapped `generate`.
        if kwargs.keys() & _OUR_KEYWORDS:
            _refuse_paged_cache(kwargs)
        config, model_kwargs = original(model, generation_config, *rest, **kwargs)
        if is_ours and not hasattr(config, "_samedraw_call"):  # Whisper's outer call has done it.
            Call.attach(config, model, generation_config, kwargs)
        return config, model_kwargs

    hooks.wrap(GenerationMixin, "generate", check_cache)
    hooks.wrap(GenerationMixin, "_extract_generation_mode_kwargs", pass_arguments)
    hooks.wrap(GenerationMixin, "_prepare_generation_config", note_settings)


def _refuse_paged_cache(kwargs: dict[str, Any]) -> None:
    if kwargs.get("cache_implementation") == "paged":
        raise ValueError("with cache_implementation='paged', transformers runs no custom loop")
