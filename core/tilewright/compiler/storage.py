"""The one place that decides how each weight, and each tensor between kernels, lies in memory.

Templates and schedules see a tensor in the type that it is computed in. Lowering converts at each load and store.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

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


@dataclass
class Storage:
    """How the arguments of a model's kernels are stored."""

    weights: dict[Packed, DType] = field(default_factory=dict)
    """The constants to pack, and the type to store each in."""
    _forms: dict[Argument, Stored] = field(default_factory=dict)

    def forms(self, step: Step) -> tuple[Stored, ...]:
        """Return how each of the parameters of a step's kernel is stored."""
        return tuple(self._forms[argument] for argument in step.arguments)

    def arguments(self, step: Step) -> list[Argument]:
        """Return what to pass to a step's lowered kernels. `Buffer.position` is an index into this list."""
        return step.arguments


def choose_storage(steps: Sequence[Step], visible: Container[object], target: Target) -> Storage:
    """The `visible` tensors are the caller's, and stay as they are."""
    users: dict[Argument, list[tuple[Step, Tensor]]] = {}
    for step in steps:
        for argument, tensor in zip(step.arguments, step.kernel.parameters, strict=True):
            users.setdefault(argument, []).append((step, tensor))
    lowering = lowering_for(target)
    result = Storage()
    for argument, uses in users.items():
        whole = argument.recipe if isinstance(argument, Packed) else argument
        stored = Stored(whole.dtype)
        if argument not in visible:
            if target.precision == "float16" and whole.dtype is DType.FLOAT32 and _may_be_half(argument, uses):
                stored = Stored(DType.FLOAT16)
            stored = lowering.storage(whole, stored.dtype, [(step.kernel.tree, tensor) for step, tensor in uses])
        result._forms[argument] = stored
        if isinstance(argument, Packed):
            result.weights[argument] = stored.dtype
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
