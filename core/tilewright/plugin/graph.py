"""For rewrites of the model graph. docs/rewrites.md shows one."""

from tilewright.dispatch.rewrites import Chain, Const, Match, Number, OneOf, Op, Value, rewrite

__all__ = ["Chain", "Const", "Match", "Number", "OneOf", "Op", "Value", "rewrite"]
