"""From a scheduled loop tree to flat kernels."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from tilewright.errors import LimitError
from tilewright.ir.dtype import DType
from tilewright.ir.index import maximum
from tilewright.ir.kernel import Body, FlatKernel, If
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import LoopTree
from tilewright.lower.branches import branch_on_vectors
from tilewright.lower.buffers import Buffers, Stored
from tilewright.lower.flatten import Flattener
from tilewright.lower.float16 import widen_16_bit_floats
from tilewright.lower.functions import expand_functions
from tilewright.lower.power import expand_float64_powers
from tilewright.lower.registers import promote_registers
from tilewright.lower.storage_types import expand_storage_types
from tilewright.lower.tails import place_tails
from tilewright.lower.transposes import transpose_squares
from tilewright.lower.unroll import unroll
from tilewright.lower.vouched import hoist_vouched
from tilewright.target import Target

__all__ = ["Lowering", "Stored", "lower", "lowering_for"]

Machine = TypeVar("Machine", bound=Target)


class Lowering(Generic[Machine]):
    """How kernels are lowered for a processor. Another kind of machine names a subclass in `Target.lowering`."""

    def __init__(self, target: Machine) -> None:
        self.target = target

    def lower(self, tree: LoopTree, name: str, stored: Mapping[Tensor, Stored]) -> list[FlatKernel]:
        """Make one kernel, whose arguments are the tree's inputs, its outputs and the tables of any encoded inputs.

        It branches to any variants.
        """
        buffers = Buffers(tree, self.target, stored)
        body = self._lower_body(buffers)
        scratch = dict(buffers.bytes)
        for guard, variant in reversed(tree.variants):
            outputs = {own: stored[x] for own, x in zip(variant.outputs, tree.outputs, strict=True) if x in stored}
            own = Buffers(variant, self.target, {**stored, **outputs}, buffers.arguments)
            body = (If(guard, self._lower_body(own), body),)
            scratch = {scope: maximum(size, own.bytes[scope]) for scope, size in scratch.items()}
        return [FlatKernel(name, buffers.arguments, body, scratch["arena"], scratch["worker"])]

    def _lower_body(self, buffers: Buffers) -> Body:
        """The passes, in order."""
        body = Flattener(buffers).whole()
        body = expand_storage_types(body)
        body = widen_16_bit_floats(body, self.target)
        body = expand_float64_powers(body)
        body = expand_functions(body)
        body = hoist_vouched(body)
        body = place_tails(body)
        body = unroll(body)
        body = transpose_squares(body)
        body = branch_on_vectors(body)
        promote_registers(body)
        return body

    def storage(self, tensor: Tensor, dtype: DType, uses: Sequence[tuple[LoopTree, Tensor]]) -> Stored:
        """Say how to store a weight or an intermediate as `dtype`. `uses` has each kernel's own parameter for it."""
        return Stored(dtype)

    def target_within(self, limit: LimitError) -> Machine | None:
        """Describe the machine again, so that defaults stay within a limit that a kernel broke. None if none would."""
        return None


def lowering_for(target: Machine) -> Lowering[Machine]:
    """The lowering that a target names."""
    lowering: Lowering[Machine] = pkgutil.resolve_name(target.lowering)(target)
    return lowering


def lower(
    tree: LoopTree, target: Target, name: str = "kernel", stored: Mapping[Tensor, Stored] = {}
) -> list[FlatKernel]:
    """Make the flat kernels that run a loop tree on a target. The tree is left as it was."""
    return lowering_for(target).lower(tree, name, stored)
