"""The templates under the `cpu` key that a plugin can subclass, and their parts."""

from tilewright.backends.cpu.conv import Conv
from tilewright.backends.cpu.dense import BatchMatmul, Dense
from tilewright.backends.cpu.depthwise import Depthwise
from tilewright.backends.cpu.product import Product
from tilewright.backends.cpu.tiles import TASKS_PER_THREAD
from tilewright.backends.cpu.winograd import Winograd

__all__ = ["TASKS_PER_THREAD", "BatchMatmul", "Conv", "Dense", "Depthwise", "Product", "Winograd"]
