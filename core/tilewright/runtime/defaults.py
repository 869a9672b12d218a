"""Plugins may implement `Codegen`, `Device` and `Executable` without inheriting from them. This supplies the rest."""

import inspect
from typing import Any, TypeVar

_Base = TypeVar("_Base")


def with_defaults(value: Any, base: type[_Base]) -> _Base:
    """Return `value` if it is a `base`. Otherwise return a `base` that has each of its members that `value` defines."""
    if isinstance(value, base):
        return value
    completed = base()
    for name in (*vars(base), *inspect.get_annotations(base)):
        if not name.startswith("_") and hasattr(value, name):
            setattr(completed, name, getattr(value, name))
    return completed


def overrides(value: object, base: type, method: str) -> bool:
    """Return whether `value` has a method of its own in place of the default in `base`."""
    return getattr(getattr(value, method), "__func__", None) is not getattr(base, method)
