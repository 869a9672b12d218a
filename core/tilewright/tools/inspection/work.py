"""Counts the arithmetic and the memory traffic that a kernel stands for."""

import math
from collections.abc import Callable, Iterable

from tilewright.compiler.report import FusedKernel
from tilewright.graph.graph import stages_of
from tilewright.ir import expr
from tilewright.ir.index import Size
from tilewright.ir.scan import Scan
from tilewright.ir.tensor import Compute
from tilewright.ir.tree import Block, blocks_in
from tilewright.runtime.sizes import Sizes

_ARITHMETIC = {"add", "sub", "mul", "div", "min", "max", "sqrt", "exp", "log", "tanh", "erf", "pow"}


def count_flops(kernel: FusedKernel, sizes: Sizes) -> int:
    """Count the operations in the definitions of a kernel's operators, whatever its template does instead.

    A multiply-add counts as two.
    """

    def operations(values: Iterable[expr.Expr]) -> int:
        return sum(node.op in _ARITHMETIC for node in expr.walk(values))

    def of_stage(stage: Compute) -> int:
        if isinstance(stage, Scan):
            return max(sizes[stage.step.extent], 0) * sum(map(of_stage, stage.body))
        combining = operations(stage.reducer.combined) if stage.reducer else 0
        return _points(stage, sizes.__getitem__) * (operations(stage.values) + combining)

    return sum(of_stage(stage) for node in kernel.group.nodes for stage in stages_of(node))


def count_bytes(kernel: FusedKernel, sizes: Sizes) -> int:
    """Count each argument's bytes once, as it is stored.

    An argument that has more elements than reads, such as a lookup table, counts only for its reads.
    """

    def size_of(size: Size) -> int:
        return sizes[kernel.source.size(size)]

    tree = kernel.source.tree
    total = 0
    reads = dict.fromkeys(tree.inputs, 0)
    for block in blocks_in(tree.body):
        for tensor in (load.args[0] for load in block.loads if load.args[0] in reads):
            reads[tensor] += _points(block, size_of)
    buffers = {buffer.position: buffer for launch in kernel.launches for buffer in launch.arguments}
    for position, tensor in enumerate(kernel.source.parameters):
        if buffer := buffers.get(position):
            elements = math.prod(map(size_of, tensor.shape))
            total += min(elements, reads.get(tensor, elements)) * buffer.dtype.bytes
    return total


def _points(stage: Compute | Block, size_of: Callable[[Size], int]) -> int:
    return math.prod(max(size_of(axis.extent), 0) for axis in (*stage.axes, *stage.reduce_axes))
