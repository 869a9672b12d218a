"""A digest of a graph, for the cache's key. Two graphs with the same digest compile to the same model.

It covers every object that the graph reaches: each tensor with its operator, its computes down to the last index, and
the values of each constant. So a user's own operator is known by what it computes, not by its name. Objects are
numbered in the order in which they are met, which records how they are shared and nothing of where they are in memory.
An object of a kind that is not known here leaves the graph with no digest, and it is then compiled every time.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from tilewright.ir.expr import Expr
from tilewright.ir.index import Atom, Index, Site
from tilewright.ir.tensor import Call, Constant, Tensor

_LITERALS = (type(None), bool, int, float, str, bytes, range)
_DERIVED = {"__weakref__", "depth", "guesses", "hi", "lo", "newest", "serial", "uses", "weight"}
"""The members of expressions and indices that follow from the others, or that only tell when they were made."""


class _UnknownKind(Exception):
    """Raised for an object whose meaning its members may not capture, such as a function."""


def digest_of_graph(graph: Any) -> str | None:
    """Return the digest, or None if the graph holds something that cannot be told apart from another of its kind."""
    digest = xxhash.xxh3_128()
    numbers: dict[int, int] = {}
    met: list[object] = []  # It also keeps each object alive, so that no id is used twice.

    def describe(value: object) -> object:
        if type(value) in _LITERALS:
            return value
        if isinstance(value, enum.Enum):
            return type(value).__qualname__, value.name
        if isinstance(value, np.ndarray | np.generic):
            return _describe_array(np.asarray(value))
        if isinstance(value, tuple | list):
            return type(value).__qualname__, [describe(item) for item in value]
        if isinstance(value, Mapping):
            return "mapping", [(describe(key), describe(item)) for key, item in value.items()]
        if id(value) not in numbers:
            numbers[id(value)] = len(met)
            met.append(value)
        return "object", numbers[id(value)]

    try:
        digest.update(ascii(describe(vars(graph))).encode())
        for value in met:  # It grows as new objects are met, so a long chain of nodes needs no recursion.
            kind = type(value)
            digest.update(ascii((kind.__module__, kind.__qualname__, describe(_members(value)))).encode())
    except _UnknownKind:
        return None
    return digest.hexdigest()


def _members(value: Any) -> Sequence[object]:
    """Return all that an object's meaning depends on."""
    if isinstance(value, Tensor):
        return value.name, value.shape, value.dtype, value.source, value.call
    if isinstance(value, Call):
        return value.op, value.inputs, value.attrs, value.label, value.elementwise, value.exact
    if isinstance(value, Constant):
        return [value.read()]
    if isinstance(value, Site):
        return [value.message]
    if isinstance(value, Expr | Index | Atom):
        slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
        return [getattr(value, name) for name in slots if name not in _DERIVED]
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("tilewright."):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise _UnknownKind


def _describe_array(array: np.ndarray[Any, Any]) -> object:
    if array.dtype.hasobject:
        raise _UnknownKind
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return "array", str(array.dtype), array.shape, xxhash.xxh3_128_hexdigest(data.data)
