"""Large blocks of host memory, for weights and arenas."""

import contextlib
import ctypes
import mmap

import numpy as np

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.target import host

HUGE_PAGE = 2 << 20
_HEADER_BYTES = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address
_madvise = ctypes.CDLL(None).madvise


def address(array: Array | None) -> int:
    """Five times as quick as `array.ctypes.data`. By NumPy's C interface, it follows the object's header."""
    return 0 if array is None else _pointer_at(id(array) + _HEADER_BYTES).value


def allocate(size: int, purpose: str) -> Array:
    """Zeroed, page-aligned bytes that a forked child does not share. Large blocks ask for huge pages."""
    huge = size >= HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        if size > host.memory_bytes():  # The system would promise it, and kill the process on use.
            raise OverflowError
        block = mmap.mmap(-1, size + (2 * HUGE_PAGE if huge else 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise Error(host.too_large(size, purpose)) from None
    whole = np.frombuffer(block, np.uint8)
    if not huge:
        return whole[:size]
    with contextlib.suppress(OSError):  # The kernel may be built without them.
        block.madvise(mmap.MADV_HUGEPAGE)
    start = -whole.ctypes.data % HUGE_PAGE
    return whole[start : start + size]


def release(part: Array) -> None:
    """Give the system the pages that lie wholly inside part of a block from `allocate`. Their contents are lost."""
    start = address(part) + -address(part) % mmap.PAGESIZE
    length = (address(part) + part.size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
