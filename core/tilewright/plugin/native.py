"""For the loader of a CPU's machine code. It imports LLVM's linker, and none of the compiler."""

from tilewright.runtime.abi import ENTRY, POOL_OBJECT, ZEROS_REACH, Context, FrameLayout
from tilewright.runtime.frame import RunFrame
from tilewright.runtime.jit import host_processor
from tilewright.runtime.native import NativeExecutable
from tilewright.target.extensions import family
from tilewright.target.host import cache_bytes

__all__ = [
    "ENTRY", "POOL_OBJECT", "ZEROS_REACH", "Context", "FrameLayout", "NativeExecutable", "RunFrame", "cache_bytes",
    "family", "host_processor",
]  # fmt: skip
