"""Runs a Plan whose parts are each an `Executable` of their own. Tensors pass between the parts as NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime.device import Device
from tilewright.runtime.failures import Failures, RunFailure
from tilewright.runtime.model import Executable, Outputs, new_output
from tilewright.runtime.plan import Enclosing, Phase, Plan, Reserve, RunPart, Signature, Swap, TensorInfo, walk
from tilewright.runtime.sizes import Sizes
from tilewright.runtime.walker import Walker, as_bytes, swap_entries


class LoadedPart(NamedTuple):
    signature: Signature
    """The names of its inputs and outputs are buffers of the Plan."""
    executable: Executable


class PartsExecutable(Executable):
    def __init__(self, plan: Plan, parts: Sequence[LoadedPart], device_name: str | None = None) -> None:
        if device_name is not None:
            self.device = Device()
            self.device.name = device_name
        self.plan = plan
        self.parts = parts
        self.failures = Failures(plan)
        self.enclosing: dict[object, Enclosing] = dict(walk(plan.body))

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        walker = _PartsWalker(self, inputs, sizes)
        walker.follow(self.plan.body)
        for buffer, output in zip(self.plan.output_buffers, outputs(walker.sizes), strict=True):
            as_bytes(output)[:] = walker.read(buffer, output.nbytes)


class _PartsWalker(Walker):
    def __init__(self, executable: PartsExecutable, inputs: Sequence[Array], sizes: Sizes) -> None:
        super().__init__(executable.failures, sizes)
        self._executable = executable
        self._arrays = dict(zip(executable.plan.input_buffers, inputs, strict=True))

    def compute(self, statement: Phase | RunPart) -> None:
        assert isinstance(statement, RunPart)
        signature, executable = self._executable.parts[statement.number]
        results: list[Any] = [None] * len(signature.outputs)

        def outputs(sizes: Sizes) -> list[Any]:
            self.sizes = self.sizes.updated(sizes.values)
            for position, (info, shape) in enumerate(zip(signature.outputs, sizes.output_shapes, strict=True)):
                if results[position] is None and shape is not None:
                    results[position] = new_output(info, shape, None)
            return results

        try:
            sizes = self.sizes.for_part(signature)
            executable.run([*map(self._tensor, signature.inputs)], sizes, outputs)
        except Error as problem:
            problem.args = (RunFailure(str(problem), self._executable.enclosing[statement]).text(self.sizes),)
            raise
        self._arrays.update(zip((info.name for info in signature.outputs), results, strict=True))

    def _tensor(self, info: TensorInfo) -> Array:
        data = self.read(info.name, self.sizes[info.bytes])
        return data.view(info.dtype.numpy).reshape([self.sizes[size] for size in info.shape])

    def reserve(self, statement: Reserve) -> None:
        self._arrays[statement.buffer] = np.empty(self.sizes[statement.bytes], np.uint8)

    def swap(self, statement: Swap) -> None:
        swap_entries(self._arrays, statement.first, statement.second)

    def read_computed(self, buffer: str, size: int) -> Array:
        return as_bytes(self._arrays[buffer])[:size]
