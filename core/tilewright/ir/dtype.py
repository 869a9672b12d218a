"""Element types."""

from __future__ import annotations

import enum
import functools
from typing import Any

import numpy as np

from tilewright.errors import Error


class DType(enum.StrEnum):
    """The type of a tensor's elements. Members equal their names, so `dtype == "float32"` works."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BFLOAT16:
            import ml_dtypes  # Slow to import, so only on demand.

            return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]
        return np.dtype(self.value)

    @functools.cached_property
    def bytes(self) -> int:
        return 2 if self is DType.BFLOAT16 else self.numpy.itemsize

    @functools.cached_property
    def widened(self) -> DType:
        """The type that arithmetic is done in: float32 for the 16-bit floats, and otherwise this one."""
        return DType.FLOAT32 if self.is_float and self.bytes == 2 else self

    @functools.cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @functools.cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @functools.cached_property
    def is_signed(self) -> bool:
        return self.is_float or self.value.startswith("int")

    @functools.cached_property
    def lowest(self) -> float:
        """The smallest value of this type, which is the identity of `max`."""
        if self.is_float:
            return -np.inf
        return int(np.iinfo(self.numpy).min) if self.is_integer else False

    @functools.cached_property
    def highest(self) -> float:
        """The largest value of this type, which is the identity of `min`."""
        if self.is_float:
            return np.inf
        return int(np.iinfo(self.numpy).max) if self.is_integer else True

    def __repr__(self) -> str:
        return self.value


DTypeLike = DType | str | np.dtype[Any] | type


def as_dtype(dtype: DTypeLike) -> DType:
    """Convert a name, a NumPy dtype or a NumPy scalar type to a `DType`."""
    if isinstance(dtype, DType):
        return dtype
    try:
        return DType(dtype if isinstance(dtype, str) else np.dtype(dtype).name)
    except (TypeError, ValueError):
        raise Error(f"unsupported dtype '{dtype}'; the dtypes are {', '.join(DType)}") from None
