"""Decides how each weight, and each tensor between kernels, lies in memory: as halves or not, in a texture or not."""

from __future__ import annotations

from collections.abc import Container, Sequence

from tilewright.compiler.steps import Argument, Packed, Step
from tilewright.ir.dtype import DType
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import StepBlock
from tilewright.lower import Stored, lowering_for
from tilewright.lower.halves import fits_half
from tilewright.target import Target

_LARGE = 4096


def choose_storage(steps: Sequence[Step], visible: Container[object], target: Target) -> dict[Argument, Stored]:
    """The `visible` tensors are the caller's, and stay as they are."""
    users: dict[Argument, list[tuple[Step, Tensor]]] = {}
    for step in steps:
        for argument, tensor in zip(step.arguments, step.kernel.parameters, strict=True):
            users.setdefault(argument, []).append((step, tensor))
    lowering = lowering_for(target)
    result = {}
    for argument, uses in users.items():
        whole = argument.recipe if isinstance(argument, Packed) else argument
        stored = Stored(whole.dtype)
        if argument not in visible:
            if target.precision == "float16" and whole.dtype is DType.FLOAT32 and _may_be_half(argument, uses):
                stored = Stored(DType.FLOAT16)
            stored = lowering.storage(whole, stored.dtype, [(step.kernel.tree, tensor) for step, tensor in uses])
        result[argument] = stored
    return result


def _may_be_half(argument: Argument, uses: Sequence[tuple[Step, Tensor]]) -> bool:
    """The operands of templates, and large tables. The rest hold masks, squares and exponentials, which may be huge."""
    is_operand = any(tensor in step.kernel.operands for step, tensor in uses)
    if isinstance(argument, Packed):
        shape = argument.recipe.shape
        is_table = sum(size != 1 for size in shape) > 1 and typical(volume(shape)) >= _LARGE
        return (is_operand or is_table) and fits_half(argument.value())
    writers = (block for step, tensor in uses for block in step.kernel.tree.writers(tensor))
    return is_operand and not any(block.reducer or isinstance(block, StepBlock) for block in writers)
