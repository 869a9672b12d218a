"""The one place that decides how each weight, and each tensor between kernels, lies in memory.

Templates and schedules see a tensor in the type that it is computed in, and lowering converts at each load and store.
A large weight that is made from narrow numbers is stored as those. With `precision="float16"`, other float32 tensors
are stored as float16 where that is safe. A GPU's lowering may then put any of them in a texture.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.compiler.narrowing import narrowed
from tilewright.compiler.steps import Argument, Packed, Step
from tilewright.ir.dtype import DType
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import LoopTree, StepBlock
from tilewright.lower import Stored, lowering_for
from tilewright.lower.float16 import fits_float16
from tilewright.target import Target

_LARGE = 4096
"""A weight with fewer elements than this saves too little memory to be worth converting at each load."""
_Uses = Sequence[tuple[Step, Tensor]]
"""The steps that are given an argument, each with its kernel's parameter for it."""


class _Choice(NamedTuple):
    """What is passed in place of an argument, how that is stored, and the tables that decode it."""

    passed: Argument
    form: Stored
    tables: tuple[Packed, ...] = ()


class _Parameters(Sequence[tuple[LoopTree, Tensor]]):
    """The tree and the parameter of each use. A kernel is scheduled only if the lowering looks at its tree."""

    def __init__(self, uses: _Uses) -> None:
        self._uses = uses

    def __len__(self) -> int:
        return len(self._uses)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return _Parameters(self._uses[position])
        step, tensor = self._uses[position]
        return step.kernel.tree, tensor


class StorageChooser:
    """How the arguments of a model's kernels are stored."""

    def __init__(self, choices: dict[Argument, _Choice]) -> None:
        self._choices = choices
        self.weights: dict[Packed, DType] = {}
        """The constants to pack, and the type to store each in."""
        for passed, form, tables in choices.values():
            if isinstance(passed, Packed):
                self.weights[passed] = form.dtype
            self.weights.update((table, table.recipe.dtype) for table in tables)

    def forms(self, step: Step) -> tuple[Stored, ...]:
        """Return how each of the parameters of a step's kernel is stored."""
        return tuple(self._choices[argument].form for argument in step.arguments)

    def arguments(self, step: Step) -> list[Argument]:
        """Return what to pass to a step's lowered kernels. `Buffer.position` is an index into this list."""
        choices = [self._choices[argument] for argument in step.arguments]
        return [*(choice.passed for choice in choices), *(table for choice in choices for table in choice.tables)]


def choose_storage(steps: Sequence[Step], visible: Container[object], target: Target) -> StorageChooser:
    """The `visible` tensors are the caller's, and stay as they are."""
    users: dict[Argument, list[tuple[Step, Tensor]]] = {}
    for step in steps:
        for argument, tensor in zip(step.arguments, step.kernel.parameters, strict=True):
            users.setdefault(argument, []).append((step, tensor))
    choices = {}
    for argument, uses in users.items():
        if argument in visible:
            choices[argument] = _Choice(argument, Stored(_tensor_of(argument).dtype))
        else:
            choices[argument] = _choose(argument, uses, target)
    return StorageChooser(choices)


def _choose(argument: Argument, uses: _Uses, target: Target) -> _Choice:
    whole = _tensor_of(argument)
    parameters = _Parameters(uses)
    lowering = lowering_for(target)
    if isinstance(argument, Packed) and _is_large(whole) and (narrow := narrowed(argument)):
        form = lowering.storage(whole, narrow.values.recipe.dtype, parameters)
        return _Choice(narrow.values, replace(form, encoding=narrow.encoding), narrow.tables)
    is_rounded = target.precision == "float16" and whole.dtype is DType.FLOAT32 and _may_be_float16(argument, uses)
    return _Choice(argument, lowering.storage(whole, DType.FLOAT16 if is_rounded else whole.dtype, parameters))


def _may_be_float16(argument: Argument, uses: _Uses) -> bool:
    """Templates' operands and large tables may be. Others hold masks, squares and exponentials, which may be huge."""
    is_operand = any(tensor in step.kernel.operands for step, tensor in uses)
    if isinstance(argument, Packed):
        is_table = sum(size != 1 for size in argument.recipe.shape) > 1 and _is_large(argument.recipe)
        return (is_operand or is_table) and fits_float16(argument.value())
    writers = (block for step, tensor in uses for block in step.kernel.tree.writers(tensor))
    return is_operand and not any(block.reducer or isinstance(block, StepBlock) for block in writers)


def _tensor_of(argument: Argument) -> Tensor:
    return argument.recipe if isinstance(argument, Packed) else argument


def _is_large(tensor: Tensor) -> bool:
    return typical(volume(tensor.shape)) >= _LARGE
