"""Element types."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import Error


@dataclass(frozen=True)
class FloatFormat:
    """The bits of a float of at most one byte. `largest`, `infinity` and `nan` are bit patterns with no sign."""

    exponent: int
    mantissa: int
    bias: int
    largest: int
    infinity: int | None = None
    nan: int | None = None

    @property
    def sign_bit(self) -> int:
        return 1 << self.exponent + self.mantissa

    @property
    def has_negative_zero(self) -> bool:
        """Whether the sign bit alone means -0.0. In the formats where it does not, it is the one NaN."""
        return self.nan != self.sign_bit

    @property
    def smallest_step(self) -> float:
        """The distance between neighbouring subnormal numbers."""
        return 2.0 ** (1 - self.bias - self.mantissa)

    @property
    def highest(self) -> float:
        """The largest finite number."""
        exponent, fraction = divmod(self.largest, 1 << self.mantissa)
        return (1 + fraction / (1 << self.mantissa)) * 2.0 ** (exponent - self.bias)


_FLOAT_FORMATS = {
    "float4_e2m1fn": FloatFormat(2, 1, bias=1, largest=0x07),
    "float6_e2m3fn": FloatFormat(2, 3, bias=1, largest=0x1F),
    "float6_e3m2fn": FloatFormat(3, 2, bias=3, largest=0x1F),
    "float8_e4m3fn": FloatFormat(4, 3, bias=7, largest=0x7E, nan=0x7F),
    "float8_e4m3fnuz": FloatFormat(4, 3, bias=8, largest=0x7F, nan=0x80),
    "float8_e5m2": FloatFormat(5, 2, bias=15, largest=0x7B, infinity=0x7C, nan=0x7E),
    "float8_e5m2fnuz": FloatFormat(5, 2, bias=16, largest=0x7F, nan=0x80),
    "float8_e8m0fnu": FloatFormat(8, 0, bias=127, largest=0xFE, nan=0xFF),  # It has no sign, no zero and no subnormals.
}
_STORAGE_ONLY_BITS = {"int2": 2, "int4": 4, "uint2": 2, "uint4": 4} | {
    name: min(1 + form.exponent + form.mantissa, 8) for name, form in _FLOAT_FORMATS.items()
}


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
    # The storage-only types, under the names that ml_dtypes gives them.
    INT2 = "int2"
    INT4 = "int4"
    UINT2 = "uint2"
    UINT4 = "uint4"
    FLOAT4_E2M1FN = "float4_e2m1fn"
    FLOAT6_E2M3FN = "float6_e2m3fn"
    FLOAT6_E3M2FN = "float6_e3m2fn"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E4M3FNUZ = "float8_e4m3fnuz"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT8_E5M2FNUZ = "float8_e5m2fnuz"
    FLOAT8_E8M0FNU = "float8_e8m0fnu"

    @functools.cached_property
    def is_storage_only(self) -> bool:
        """Whether its values can be moved, compared and cast, but take no arithmetic.

        Such a type is neither `is_float` nor `is_integer`. Its `widened` is one of the two.
        """
        return self.value in _STORAGE_ONLY_BITS

    @functools.cached_property
    def float_format(self) -> FloatFormat | None:
        """The meaning of the bits of a storage-only float. It is None for every other type."""
        return _FLOAT_FORMATS.get(self.value)

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BFLOAT16 or self.is_storage_only:
            import ml_dtypes  # Slow to import, so only on demand.

            return np.dtype(getattr(ml_dtypes, self.value))  # type: ignore[no-any-return]
        return np.dtype(self.value)

    @functools.cached_property
    def bytes(self) -> int:
        """The size of an element of an array. One of fewer than 8 bits has the low bits of a byte to itself."""
        if self.is_storage_only:
            return 1
        return 2 if self is DType.BFLOAT16 else self.numpy.itemsize

    @functools.cached_property
    def bits(self) -> int:
        return _STORAGE_ONLY_BITS.get(self.value, 8 * self.bytes)

    @functools.cached_property
    def widened(self) -> DType:
        """The type that arithmetic is done in: float32 for narrower floats, int32 for storage-only integers."""
        if self.is_storage_only:
            return DType.INT32 if self.float_format is None else DType.FLOAT32
        return DType.FLOAT32 if self.is_float and self.bytes == 2 else self

    @functools.cached_property
    def is_float(self) -> bool:
        return "float" in self.value and not self.is_storage_only

    @functools.cached_property
    def is_integer(self) -> bool:
        return "int" in self.value and not self.is_storage_only

    @functools.cached_property
    def is_signed(self) -> bool:
        return not self.value.startswith("u") and self not in (DType.BOOL, DType.FLOAT8_E8M0FNU)

    @functools.cached_property
    def lowest(self) -> float:
        """The smallest value of this type, which is the identity of `max`."""
        if self is DType.FLOAT8_E8M0FNU:
            return 1 / self.highest
        if self.widened.is_float:
            return -self.highest
        if self is DType.BOOL:
            return False
        return -(1 << self.bits - 1) if self.is_signed else 0

    @functools.cached_property
    def highest(self) -> float:
        """The largest value of this type, which is the identity of `min`."""
        if self.float_format is not None and self.float_format.infinity is None:
            return self.float_format.highest
        if self.widened.is_float:
            return np.inf
        return True if self is DType.BOOL else (1 << self.bits - self.is_signed) - 1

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
