"""For a loader. Nothing here imports the compiler, LLVM or onnx."""

from tilewright.ir.tensor import Array
from tilewright.runtime.artifact import Artifact, Stale
from tilewright.runtime.device import Device, DeviceArray, KernelCall, Request
from tilewright.runtime.model import Executable, KernelTime, Outputs
from tilewright.runtime.on_device import DeviceExecutable
from tilewright.runtime.plan import Plan
from tilewright.runtime.sizes import Sizes
from tilewright.target.host import memory_bytes, processor_name

__all__ = [
    "Array", "Artifact", "Device", "DeviceArray", "DeviceExecutable", "Executable", "KernelCall", "KernelTime",
    "Outputs", "Plan", "Request", "Sizes", "Stale", "memory_bytes", "processor_name",
]  # fmt: skip
