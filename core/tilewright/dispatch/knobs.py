"""Knobs: the choices that a template leaves open, as data."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from tilewright.errors import Error

Config: TypeAlias = Mapping[str, Any]
"""A value for each knob."""


class Choice:
    """One of some values, all of which give right results. The default joins them if it is not listed."""

    def __init__(self, *values: Any, default: Any) -> None:
        self.values = values if default in values else (*values, default)
        self.default = default

    def __repr__(self) -> str:
        return f"Choice({', '.join(map(repr, self.values))}, default={self.default!r})"


Knobs: TypeAlias = Mapping[str, Choice]


def configure(owner: str, knobs: Knobs, chosen: Config) -> Config:
    """The defaults, with `chosen` in their place."""
    for name, value in chosen.items():
        if name not in knobs:
            raise Error(f"{owner} has no knob '{name}'; its knobs are {', '.join(knobs) or 'none'}")
        if value not in knobs[name].values:
            raise Error(f"knob '{name}' of {owner} must be one of {list(knobs[name].values)}, got {value!r}")
    return {name: chosen.get(name, knob.default) for name, knob in knobs.items()}
