"""Float products whose multiply-adds take their data from one lane of a vector.

    for each step of 4 along the depth:
        patch = one vector load for each row
        for each of its 4 lanes:         `vectors` loads of weights
            registers += weights * patch[row][lane]

A broadcast from memory would take a turn of the vector unit, which the multiply-adds need.
"""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import tilewright as tw
from tilewright.plugin import cpu
from tilewright.plugin.ir import Size, typical
from tilewright.plugin.templates import Knobs, expand
from tilewright_arm_cpu.target import ARMTarget

_PATCH = "product.patch"


class _ByLane(cpu.Product):
    @property
    def step(self) -> int:
        """With 16 registers there is room for only half a vector for each row."""
        most = self.target.lanes(self.dtype) * self.target.vector_registers // 32
        return most if self.dtype.is_float and typical(self.run) >= 2 * most and most > 1 else 1

    def knobs(self) -> Knobs:
        knobs = dict(super().knobs())
        if knobs["slice"].default % self.step:  # A slice is whole steps.
            steps = math.ceil(knobs["slice"].default / self.step)
            knobs["slice"] = tw.Choice(0, 32, 64, 128, default=steps * self.step)
        return knobs | {"step": tw.Choice(1, 2, 4, default=self.step)}

    def registers(self, rows: int, vectors: int) -> int:
        patch = rows if self.step == 1 else math.ceil(rows * self.step / self.target.lanes(self.dtype))
        return rows * vectors + patch + (vectors if rows > 1 else 1) + 2

    def step_cycles(self, rows: int, vectors: int) -> float:
        assert isinstance(self.target, ARMTarget)
        loads = rows / self.step + vectors
        return max(rows * vectors / 2, 4) + loads * (0.6 if self.target.is_in_order else 0.2)

    def data(self, config: tw.Config, shape: Sequence[Size], element: Callable[..., tw.Expr]) -> Callable[..., tw.Expr]:
        if config["step"] == 1:
            return element
        patch = tw.compute(shape, element, name=_PATCH, in_bounds=True)
        return lambda *at: patch[at]

    def schedule_depth(self, s: tw.Schedule, config: tw.Config, depth: list[tw.Loop]) -> tw.Loop:
        if not any(block.name == _PATCH for block in s.blocks):
            return super().schedule_depth(s, config, depth)
        step, lane = s.split(depth[-1], [None, config["step"]])
        s.unroll(lane)
        expand(s, *s.compute_at(_PATCH, step))
        return step


class _OfFloats(tw.Template, target="arm_cpu"):
    product: ClassVar[type[cpu.Product]] = _ByLane

    def check(self, work: tw.Workload) -> None:
        super().check(work)
        if not work.attrs["out_dtype"].is_float:
            raise tw.Decline("it multiplies only floats")


class SpatialPack(_OfFloats, cpu.Conv, name="spatial_pack"):
    """Packed filters by a tile of pixels, whose patch of the input is held in registers a few channels at a time."""


class Winograd(_OfFloats, cpu.Winograd):
    """Takes 2.25 or 4 times fewer multiplications, and weights that are 1.8 or 4 times as large."""


class Dense(_OfFloats, cpu.Dense):
    """Weights packed into panels, and register tiles of rows by columns."""


class BatchMatmul(_OfFloats, cpu.BatchMatmul):
    """Each task packs a panel of the right operand, and runs the rows of the left one past it."""
