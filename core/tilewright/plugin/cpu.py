"""What describes a micro-kernel; and the templates under the `cpu` key that a plugin can subclass, with their parts."""

from tilewright.backends.cpu.micro_kernels import multiply_add
from tilewright.backends.cpu.templates.conv import Conv
from tilewright.backends.cpu.templates.dense import BatchMatmul, Dense
from tilewright.backends.cpu.templates.depthwise import Depthwise
from tilewright.backends.cpu.templates.product import TiledProduct as Product
from tilewright.backends.cpu.templates.tiles import TASKS_PER_THREAD
from tilewright.backends.cpu.templates.winograd import Winograd
from tilewright.target.micro_kernel import Encoding, MicroKernel, RegisterTile

__all__ = [
    "TASKS_PER_THREAD", "BatchMatmul", "Conv", "Dense", "Depthwise", "Encoding", "MicroKernel", "Product",
    "RegisterTile", "Winograd", "multiply_add",
]  # fmt: skip
