"""Decides how each weight, and each tensor between kernels, lies in memory: as halves or not, in a texture or not."""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np

from tilewright.compiler.steps import Argument, Packed, Step
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor
from tilewright.lower import Stored
from tilewright.lower.gpu.memory import suits_texture, texture_for
from tilewright.target import GPUTarget, Target

_LARGEST_HALF = 65504


def choose_storage(steps: Sequence[Step], visible: Container[object], target: Target) -> dict[Argument, Stored]:
    """The `visible` tensors are the caller's, and stay as they are."""
    users: dict[Argument, list[tuple[Step, Tensor]]] = {}
    for step in steps:
        for argument, tensor in zip(step.arguments, step.kernel.parameters, strict=True):
            users.setdefault(argument, []).append((step, tensor))
    result = {}
    for argument, uses in users.items():
        whole = argument.recipe if isinstance(argument, Packed) else argument
        stored = Stored(whole.dtype)
        if argument not in visible:
            if target.precision == "float16" and whole.dtype is DType.FLOAT32 and _may_be_half(argument, uses):
                stored = Stored(DType.FLOAT16)
            texture = texture_for(whole, stored, target) if isinstance(target, GPUTarget) else None
            if texture and suits_texture([(step.kernel.tree, tensor) for step, tensor in uses]):
                stored = Stored(stored.dtype, texture)
        result[argument] = stored
    return result


def _may_be_half(argument: Argument, uses: Sequence[tuple[Step, Tensor]]) -> bool:
    """Constants that fit, and what templates read and write. Others, like a norm's sums, are few but may be huge."""
    if isinstance(argument, Packed):
        magnitudes = np.abs(argument.value())
        return not np.any((magnitudes > _LARGEST_HALF) & np.isfinite(magnitudes))
    sums_in_place = any(block.reducer for step, tensor in uses for block in step.kernel.tree.writers(tensor))
    return any(step.kernel.has_template for step, _ in uses) and not sums_in_place
