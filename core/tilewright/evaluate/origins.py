"""Finds what a tensor's values follow from.

Answers are cached, so asking at every node of a graph takes linear time.
"""

import enum
import weakref
from collections.abc import Sequence

from tilewright.evaluate import evaluate
from tilewright.ir.index import as_index, volume
from tilewright.ir.tensor import Array, Compute, Tensor, postorder

MOST_ELEMENTS = 4096
"""A tensor with more elements is not taken for a list of sizes, and its values are not cached."""


class Origin(enum.IntEnum):
    """What a tensor's values follow from. A tensor has the highest origin among its own and those of its inputs."""

    CONSTANTS = 0
    SIZES = 1
    LISTS = 2
    """It depends on placeholders that may turn out to have only a few elements."""
    TENSORS = 3
    """It depends on some other placeholder."""


_origins: weakref.WeakKeyDictionary[Tensor, Origin] = weakref.WeakKeyDictionary()
_values: weakref.WeakKeyDictionary[Tensor, Array] = weakref.WeakKeyDictionary()


def inputs_of(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.source.inputs if isinstance(tensor.source, Compute) else ()


def origin_of(tensor: Tensor) -> Origin:
    for x in postorder([tensor], lambda x: () if x in _origins else inputs_of(x)):
        if x not in _origins:
            _origins[x] = max([_own_origin(x), *(_origins[source] for source in inputs_of(x))])
    return _origins[tensor]


def _own_origin(tensor: Tensor) -> Origin:
    if tensor.source is None:
        is_list = tensor.ndim == 1 or as_index(volume(tensor.shape)).hi <= MOST_ELEMENTS
        return Origin.LISTS if is_list else Origin.TENSORS
    return Origin.SIZES if isinstance(tensor.source, Compute) and tensor.source.dims else Origin.CONSTANTS


def constant_value(tensor: Tensor) -> Array:
    """The values of a tensor that follows from constants alone. They are read-only."""
    reached = postorder([tensor], lambda x: () if x in _values else inputs_of(x))
    lists = [x for x in reached if x not in _values and as_index(volume(x.shape)).hi <= MOST_ELEMENTS]
    value, *found = evaluate([tensor, *lists], {x: _values[x] for x in reached if x in _values})
    for x, array in zip(lists, found, strict=True):
        _values[x] = kept = array.copy()  # A view would keep all of a larger array.
        kept.flags.writeable = False
    return _values.get(tensor, value)
