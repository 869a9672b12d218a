"""From a scheduled loop tree to a flat kernel."""

from tilewright.ir import kernel as flat
from tilewright.ir.index import Dim, Site
from tilewright.ir.kernel import FlatKernel
from tilewright.ir.tree import LoopTree
from tilewright.lower.buffers import Buffers
from tilewright.lower.flatten import flatten
from tilewright.lower.functions import expand_functions
from tilewright.lower.halves import widen_halves
from tilewright.lower.registers import promote_registers
from tilewright.lower.tails import place_tails
from tilewright.lower.unroll import unroll
from tilewright.target import Target

__all__ = ["lower"]


def lower(tree: LoopTree, target: Target, name: str = "kernel") -> FlatKernel:
    """The kernel's arguments are the tree's inputs, then its outputs. The tree is left as it was."""
    buffers = Buffers(tree, target)
    body = flatten(tree, buffers, target)
    body = widen_halves(body, target)
    body = expand_functions(body)
    body = place_tails(body)
    body = unroll(body)
    promote_registers(body)

    used = flat.uses(body)
    dims = sorted((item for item in used if isinstance(item, Dim)), key=lambda dim: dim.name)
    sites = sorted((item for item in used if isinstance(item, Site)), key=lambda site: site.message)
    return FlatKernel(
        name, buffers.arguments, tuple(dims), tuple(sites), body, buffers.bytes["arena"], buffers.bytes["worker"]
    )
