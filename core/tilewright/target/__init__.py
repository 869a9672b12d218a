"""What the compiler knows about a machine."""

from tilewright.target.description import Target
from tilewright.target.gpu import GPUTarget

__all__ = ["GPUTarget", "Target"]
