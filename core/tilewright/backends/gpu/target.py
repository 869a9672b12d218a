"""The description of a GPU."""

from dataclasses import dataclass
from typing import ClassVar

from tilewright.ir.dtype import DType
from tilewright.ir.kernel import Texture
from tilewright.ir.tree import BLOCK_AXES, THREAD_AXES, VIRTUAL
from tilewright.target.description import Target


@dataclass(frozen=True, kw_only=True)
class GPUTarget(Target):
    """A machine whose kernels are launched over a grid of blocks of threads."""

    lowering: ClassVar[str] = "tilewright.backends.gpu.lower:GPULowering"

    device: str | None = None
    """The `device=` that was described."""
    max_threads: int = 256
    """In a block."""
    max_extents: tuple[int, int, int] = (256, 256, 64)
    """A block's threads along x, y and z."""
    shared_bytes: int = 16 << 10
    compute_units: int = 8
    simd_width: int = 32
    """How many threads run in step. It guides defaults, and nothing relies on it."""
    subgroup_sizes: tuple[int, ...] = ()
    """The extents that a loop bound to "lane" may have."""
    registers: int = 64
    """How many 32-bit values a thread can hold without spilling or leaving the device short of threads."""
    converts_float16: bool = True
    scopes: tuple[str, ...] = ("shared", "subgroup")
    thread_axes: tuple[str, ...] = (*BLOCK_AXES, VIRTUAL, *THREAD_AXES)

    def texture_for(self, shape: tuple[int, ...], dtype: DType) -> Texture | None:
        """The image in which to keep a tensor that kernels write, and read, a texel at a time; None for a buffer."""
        return None

    @property
    def host_threads(self) -> int:
        return 0

    def __str__(self) -> str:
        return self.name
