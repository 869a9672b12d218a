"""ONNX's element types: their codes, the names that ONNX Runtime shows, and their NumPy dtypes."""

import functools
from typing import Any

import numpy as np

from tilewright.onnxruntime.errors import InvalidArgument, catchable

_NAMES = (
    "undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16", "double",
    "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2",
    "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0", "uint2", "int2",
)  # fmt: skip
"""Each is at the position of its code."""
_NUMPY_NAMES = {
    "float": "float32",
    "double": "float64",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float8e8m0": "float8_e8m0fnu",
    "float4e2m1": "float4_e2m1fn",
}
_CODES = {_NUMPY_NAMES.get(name, name): code for code, name in enumerate(_NAMES)}
_NOT_ONE_TO_AN_ADDRESS = {"undefined", "string", "uint4", "int4", "float4e2m1", "uint2", "int2"}
"""ONNX Runtime keeps the elements of these types otherwise than NumPy does, so its memory cannot be used as it is."""


def name_of(code: int) -> str:
    return _NAMES[code] if 0 <= code < len(_NAMES) else str(code)


def code_of(dtype: np.dtype[Any]) -> int:
    if dtype.name not in _CODES:
        raise catchable(InvalidArgument, f"{dtype} is not an element type that tilewright takes")
    return _CODES[dtype.name]


def tensor_type(dtype: np.dtype[Any]) -> str:
    """Name a tensor's type as ONNX Runtime does, as in "tensor(float)"."""
    return f"tensor({name_of(code_of(dtype))})"


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    """Return the dtype for a name such as "float". It raises `TypeError` if there is none."""
    numpy_name = _NUMPY_NAMES.get(name, name)
    if numpy_name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  It gives NumPy the narrow types, and is slow to import.
    return np.dtype(numpy_name)


def dtype_in_memory(element_type: Any) -> np.dtype[Any]:
    """Return the dtype of a caller's memory, whose type is given as NumPy names it or by ONNX's code."""
    try:
        code = element_type if isinstance(element_type, int) else code_of(np.dtype(element_type))
        if name_of(code) not in _NOT_ONE_TO_AN_ADDRESS and 0 < code < len(_NAMES):
            return dtype_named(name_of(code))
    except TypeError:
        pass
    raise catchable(InvalidArgument, f"{element_type!r} is not an element type of a whole number of bytes")
