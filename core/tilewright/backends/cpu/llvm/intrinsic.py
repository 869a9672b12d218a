"""An intrinsic that LLVM can emit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.backends.cpu.llvm.builder import Value
from tilewright.ir.intrinsic import Intrinsic


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class VectorIntrinsic(Intrinsic):
    """An intrinsic whose sums are held in vectors, so each `sums_per_vector` of them must be adjacent in memory."""

    sums_per_vector: int
    emit: Callable[..., Sequence[Value]]
    """Emits the instruction. It takes a `Builder`, the vectors of sums, each left operand and each right operand, and
    returns the new sums. There is one operand for each place that `left` and `right` list."""
