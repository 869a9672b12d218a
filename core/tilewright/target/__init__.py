"""What the compiler knows about a machine."""

from tilewright.target.description import Target

__all__ = ["Target"]
