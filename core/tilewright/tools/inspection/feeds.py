"""The inputs for a tool that can do without the user's own."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.ir.index import Size
from tilewright.ir.tensor import Array
from tilewright.runtime.plan import TensorInfo
from tilewright.target import host

_OPEN_BATCH = 1
_OPEN_SIZE = 128


def completed(
    inputs: Sequence[TensorInfo], given: Mapping[str, Array], chosen: Mapping[Size, int] = {}
) -> dict[str, Array]:
    """Make up the inputs that are missing, at the open sizes that are `chosen` or that the given ones imply."""
    feeds = dict(given)
    sizes = dict(chosen)
    for info in inputs:
        sizes.update(zip(info.shape, feeds[info.name].shape if info.name in feeds else (), strict=False))
    rng = np.random.default_rng(0)
    for info in inputs:
        if info.name not in feeds:
            shape = [
                size if isinstance(size, int) else sizes.setdefault(size, _OPEN_SIZE if axis else _OPEN_BATCH)
                for axis, size in enumerate(info.shape)
            ]
            if (size := 16 * math.prod(shape)) > host.memory_bytes():
                raise Error(host.too_large(size, f"a made-up input '{info.name}' of shape {shape}") + " (see --shape)")
            values = rng.standard_normal(shape) if info.dtype.is_float else np.full(shape, "mask" in info.name)
            feeds[info.name] = values.astype(info.dtype.numpy)
    return feeds
