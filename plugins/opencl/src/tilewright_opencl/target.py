"""The description of an OpenCL device."""

from dataclasses import dataclass

from tilewright.plugin.backend import GPUTarget
from tilewright.plugin.ir import DOT4, Intrinsic


@dataclass(frozen=True, kw_only=True)
class OpenCLTarget(GPUTarget):
    """A plugin gives a typical one. A real device's own limits replace its limits, and an emulator keeps to them."""

    vendor: str = ""
    """A word in the name or the vendor of the GPUs that the target is for. By default, any GPU is."""
    kind: str = "GPU"
    """What messages call them."""
    image_limit: tuple[int, int] = (16384, 16384)
    """The most rows and columns of a 2-D image; zeros if there are no images."""
    image_dtypes: tuple[str, ...] = ("float32", "float16")
    """The dtypes that an RGBA image can hold."""
    intrinsics: tuple[Intrinsic, ...] = (DOT4,)
