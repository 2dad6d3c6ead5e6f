"""Take over a method of an engine. Raises if the method is gone, or has other arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a function of a module, class or object. `around` gets the original first."""
    stock = _original(owner, name)
    call = functools.partial(around, stock)
    _check_arguments(owner, name, call)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    setattr(owner, name, wrapper)


def replace(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    """Replace an object's method with `stand_in`, which does not get the original."""
    _check_arguments(owner, name, stand_in)
    setattr(owner, name, stand_in)


def _original(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):  # The engine would never call the new one.
        raise _cannot_attach(owner, name, "is gone")
    return getattr(owner, name)


def _check_arguments(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    parameters = inspect.signature(_original(owner, name)).parameters.values()
    positional = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    keywords = {one.name: None for one in parameters if one.kind is one.KEYWORD_ONLY}
    try:
        inspect.signature(stand_in).bind_partial(*positional, **keywords)
    except TypeError:
        arguments = ", ".join([*positional, *keywords])
        raise _cannot_attach(owner, name, f"has other arguments: {arguments}") from None


def _cannot_attach(owner: Any, name: str, fault: str) -> RuntimeError:
    owner_name = getattr(owner, "__name__", type(owner).__name__)
    return RuntimeError(
        f"samedraw cannot attach to this release of the engine: {owner_name}.{name} {fault}"
    )
