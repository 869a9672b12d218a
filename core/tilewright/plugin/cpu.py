"""The templates under the `cpu` key that a plugin can subclass, and their parts."""

from tilewright.backends.cpu.templates.conv import Conv
from tilewright.backends.cpu.templates.dense import BatchMatmul, Dense
from tilewright.backends.cpu.templates.depthwise import Depthwise
from tilewright.backends.cpu.templates.product import Product
from tilewright.backends.cpu.templates.tiles import TASKS_PER_THREAD
from tilewright.backends.cpu.templates.winograd import Winograd

__all__ = ["TASKS_PER_THREAD", "BatchMatmul", "Conv", "Dense", "Depthwise", "Product", "Winograd"]
