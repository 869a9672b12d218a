"""From a scheduled loop tree to flat kernels."""

from collections.abc import Mapping

from tilewright.ir.kernel import FlatKernel
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import LoopTree
from tilewright.lower.buffers import Buffers, Stored
from tilewright.lower.flatten import Flattener
from tilewright.lower.functions import expand_functions
from tilewright.lower.gpu import lower_launches
from tilewright.lower.halves import widen_halves
from tilewright.lower.power import expand_float64_powers
from tilewright.lower.registers import promote_registers
from tilewright.lower.tails import place_tails
from tilewright.lower.unroll import unroll
from tilewright.target import GPUTarget, Target

__all__ = ["Stored", "lower"]


def lower(
    tree: LoopTree, target: Target, name: str = "kernel", stored: Mapping[Tensor, Stored] = {}
) -> list[FlatKernel]:
    """One kernel, whose arguments are the tree's inputs and then its outputs; on a GPU, one for each nest.

    The tree is left as it was.
    """
    if isinstance(target, GPUTarget):
        return lower_launches(tree, target, name, stored)
    buffers = Buffers(tree, target, stored)
    body = Flattener(buffers).whole()
    body = widen_halves(body, target)
    body = expand_float64_powers(body)
    body = expand_functions(body)
    body = place_tails(body)
    body = unroll(body)
    promote_registers(body)
    return [FlatKernel(name, buffers.arguments, body, buffers.bytes["arena"], buffers.bytes["worker"])]
