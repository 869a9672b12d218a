"""Knobs: the choices that a template leaves open, as data."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from tilewright.errors import Error

Config: TypeAlias = Mapping[str, Any]
"""A value for each knob."""


class Choice:
    """One of some values, all of which give right results. The default joins them if it is not listed."""

    def __init__(self, *values: Any, default: Any) -> None:
        self.values = values if default in values else (*values, default)
        self.default = default

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.values))}, default={self.default!r})"

    def accepts(self, value: Any) -> bool:
        return value in self.values

    def describe(self) -> str:
        """What it accepts, in words for an error."""
        return f"one of {list(self.values)}"

    def read(self, text: str) -> Any:
        """The value that `as_text` writes as `text`; or the text itself, if it stands for none of this knob's."""
        return next((value for value in self.values if as_text(value) == text), text)


class Count(Choice):
    """A knob that takes any positive whole number. Its `values` are only those that the tuner tries."""

    def accepts(self, value: Any) -> bool:
        return value in self.values or (type(value) is int and value > 0)

    def describe(self) -> str:
        return "a positive whole number"

    def read(self, text: str) -> Any:
        return int(text) if text.isdecimal() else super().read(text)


Knobs: TypeAlias = Mapping[str, Choice]


class NoSuchName(Error, KeyError):
    """A template asked for a knob or an attribute that does not exist."""

    __str__ = Error.__str__


class ByName(dict[str, Any]):
    """Knobs or attributes by name. Asking for one that is not there is an error that lists those that are."""

    def __init__(self, kind: str, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self._kind = kind

    def __missing__(self, name: str) -> Any:
        raise NoSuchName(f"there is no {self._kind} {name!r}; the {self._kind}s are {', '.join(self) or 'none'}")


def configure(owner: str, knobs: Knobs, chosen: Config) -> Config:
    """The defaults, with `chosen` in their place."""
    for name, value in chosen.items():
        if name not in knobs:
            raise Error(f"{owner} has no knob '{name}'; its knobs are {', '.join(knobs) or 'none'}")
        if not knobs[name].accepts(value):
            raise Error(f"knob '{name}' of {owner} must be {knobs[name].describe()}, got {value!r}")
    return ByName("knob", {name: chosen.get(name, knob.default) for name, knob in knobs.items()})


def as_text(value: Any) -> str:
    """A knob's value as JSON. One of a kind that JSON lacks goes by its `repr`."""
    return json.dumps(value, default=repr)


class Candidate(NamedTuple):
    """A template or a rule by its full name, and values for its knobs: plain data, for logs and other processes."""

    name: str
    values: tuple[tuple[str, str], ...] = ()
    """Each knob, in the order of their names, with its value as text."""

    @staticmethod
    def of(name: str, config: Config) -> "Candidate":
        return Candidate(name, tuple(sorted((knob, as_text(value)) for knob, value in config.items())))

    @property
    def config(self) -> dict[str, Any]:
        return {knob: json.loads(text) for knob, text in self.values}

    def among(self, knobs: Knobs) -> Config:
        """The knobs' own values, where they have ones that read the same."""
        return {name: knobs[name].read(text) if name in knobs else text for name, text in self.values}
