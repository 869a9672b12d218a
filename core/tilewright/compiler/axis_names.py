"""Treats the names of a model's axes as hints.

A model is compiled on the understanding that axes with one name have one size, which makes its code simpler and faster.
Exporters also give one name to sizes that differ. When a run shows such a pair, the axes get names of their own.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.ir.index import Dim, dim
from tilewright.runtime.plan import TensorInfo


def fitted(inputs: Sequence[TensorInfo], arrays: Mapping[str, Any]) -> tuple[TensorInfo, ...]:
    """Return the inputs, with new names for as few axes as will make them fit these arrays. Ranks are not checked."""
    first_values: dict[Dim, int] = {}
    new_names: dict[tuple[Dim, int], str] = {}
    result = []
    for info in inputs:
        actual = arrays[info.name].shape
        shape = list(info.shape)
        for axis, size in info.open_axes if len(actual) == len(shape) else ():
            if first_values.setdefault(size, actual[axis]) != actual[axis]:
                shape[axis] = dim(new_names.setdefault((size, actual[axis]), f"{info.name}.{axis}"))
        result.append(TensorInfo(info.name, info.dtype, tuple(shape)))
    return tuple(result)


def with_unread_replaced(
    inputs: Sequence[TensorInfo], arrays: Mapping[str, Any], unread: Container[str]
) -> dict[str, Any]:
    """Return the arrays, with each unread one that contradicts an axis's name replaced by zeros that do not."""
    values: dict[Dim, int] = {}
    replaced = dict(arrays)
    for info in sorted(inputs, key=lambda info: info.name in unread):
        shape = list(arrays[info.name].shape)
        for axis, size in info.open_axes if len(shape) == len(info.shape) else ():
            shape[axis] = values.setdefault(size, shape[axis])
        if info.name in unread and tuple(shape) != arrays[info.name].shape:
            replaced[info.name] = np.zeros(shape, info.dtype.numpy)
    return replaced
