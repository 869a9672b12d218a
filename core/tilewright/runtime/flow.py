"""Runs a Plan that has branches or loops. Each of its parts is loaded as any model is, so no backend knows of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.index import Dim, Index
from tilewright.ir.tensor import Array, Shape
from tilewright.runtime.model import Executable, KernelTime, Outputs
from tilewright.runtime.plan import DISPUTED_STOP, SIZE_INPUT, Block, Branch, Loop, Plan, Signature, TensorInfo
from tilewright.runtime.sizes import Sizes
from tilewright.runtime.spares import Spares
from tilewright.runtime.stores import DeviceStore, HostStore
from tilewright.runtime.walker import DeviceExecutable


class _Part:
    def __init__(self, signature: Signature, executable: Executable, origins: Mapping[Dim, str]) -> None:
        self.signature, self.executable = signature, executable
        self.names = [info.name for info in signature.inputs if not info.name.startswith(SIZE_INPUT)]
        self.carriers = [info.shape[0].atom for info in signature.inputs[len(self.names) :]]  # type: ignore[union-attr]
        self.dims = dims = signature.dims[: len(signature.dims) - len(signature.counted)]
        origins = {dim: origins.get(dim, "the data") for dim in dims}

        @functools.lru_cache(maxsize=256)
        def sizes(*values: int) -> Sizes:
            return Sizes(signature, dict(zip(dims, values, strict=True)), origins).checked()

        self.sizes = sizes


class FlowExecutable:
    def __init__(self, plan: Plan, executables: Sequence[Executable]) -> None:
        assert plan.main is not None
        self._signature, self._main, first = plan.signature, plan.main, executables[0]
        origins: dict[Any, str] = {
            size.atom: f"axis {axis} of '{info.name}'"
            for info in reversed(plan.signature.inputs)
            for axis, size in enumerate(info.shape)
            if isinstance(size, Index)
        }
        self._parts = [_Part(part.signature, each, origins) for part, each in zip(plan.parts, executables, strict=True)]
        self._spares = Spares()
        for executable in executables:
            if hasattr(executable, "become_part"):
                executable.become_part(self._spares)
        self._store = HostStore()
        if isinstance(first, DeviceExecutable) and first.shares:
            self._store = DeviceStore(first, self._spares)
        if hasattr(first, "device") and (isinstance(self._store, DeviceStore) or not hasattr(first.device, "adopt")):
            self.device = first.device

    @property
    def profile(self) -> Callable[..., list[KernelTime]]:
        """It is there only if the parts have it. As a stored method it would keep a dropped model alive."""
        if not hasattr(self._parts[0].executable, "profile"):
            raise AttributeError("profile")
        return self._profile

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        self._run(inputs, outputs, lambda executable, *arguments: executable.run(*arguments))

    def _profile(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> list[KernelTime]:
        """A launch's time is its sum over all turns."""
        totals: dict[object, KernelTime] = {}

        def run(executable: Any, *arguments: Any) -> None:
            for number, time in enumerate(executable.profile(*arguments)):
                earlier = totals.get(key := (executable, number, time.kernel))
                totals[key] = time._replace(seconds=time.seconds + (earlier.seconds if earlier else 0))

        self._run(inputs, outputs, run)
        return list(totals.values())

    def _run(self, inputs: Sequence[Array], outputs: Outputs, execute: Callable[..., None]) -> None:
        run = _Run(self._parts, self._store, execute)
        try:
            results = run.block(self._main, map(self._store.taken, inputs))
            for output, result in zip(outputs(Sizes(self._signature, run.dims, {})), results, strict=True):
                self._store.copy(result, output)
        finally:
            self._spares.count(1)


class _Run:
    """The tensors of one run by name, and its sizes. No tensor is written to after the step that makes it."""

    def __init__(self, parts: Sequence[_Part], store: HostStore, execute: Callable[..., None]) -> None:
        self._parts, self._store, self._execute = parts, store, execute
        self._tensors: dict[str, Any] = {}
        self.dims: dict[Any, int] = {}

    def block(self, block: Block, inputs: Iterable[Any] = ()) -> list[Any]:
        self._bind(block.inputs, inputs)
        for step in block.steps:
            if isinstance(step, int):
                self._part(self._parts[step])
                continue
            try:
                if isinstance(step, Branch):
                    self._bind(step.outputs, self.block(step.then if self._read(step.condition) else step.otherwise))
                else:
                    self._loop(step)
            except Error as problem:
                problem.args = (f"{step.label}: {problem}",)
                raise
        return [self._tensors[name] for name in block.outputs]

    def _bind(self, infos: Sequence[TensorInfo], arrays: Iterable[Any]) -> None:
        for info, array in zip(infos, arrays, strict=True):
            self._tensors[info.name] = array
            for axis, dim in info.open_axes:
                self.dims[dim] = array.shape[axis]

    def _read(self, name: str) -> Any:
        return self._store.on_host(self._tensors[name]).item()

    def _part(self, part: _Part) -> None:
        tensors, dims, infos = self._tensors, self.dims, part.signature.outputs
        results: list[Any] = [None] * len(infos)

        def outputs(sizes: Sizes) -> list[Any]:
            dims.update(sizes.values)
            for n, shape in enumerate(sizes.output_shapes):
                if results[n] is None and shape is not None:
                    tensors[infos[n].name] = results[n] = self._store.new(infos[n], shape)
            return results

        inputs = self._store.gathered(tensors, part.names) + [np.empty((dims[dim], 0), bool) for dim in part.carriers]
        self._execute(part.executable, inputs, part.sizes(*[dims[dim] for dim in part.dims]), outputs)

    def _loop(self, loop: Loop) -> None:
        carried, columns = [self._tensors[name] for name in loop.initial], [list[Array]() for _ in loop.stacks]
        count = None if loop.count is None else self._read(loop.count)
        going, first = loop.condition is None or self._read(loop.condition), int(loop.may_stop)
        for turn in itertools.count() if count is None else range(count):
            if not going:
                if loop.is_strict:
                    raise Error(DISPUTED_STOP)
                break
            self.dims[loop.turn.atom] = turn
            try:
                results = self.block(loop.body, [np.array(turn, np.int64), *carried])
            except Error as problem:
                problem.args = (f"turn {turn}: {problem}",)
                raise
            going = not loop.may_stop or self._store.on_host(results[0]).item()
            carried = results[first : first + len(carried)]
            for column, row in zip(columns, results[first + len(carried) :], strict=True):
                if column and row.shape != column[0].shape:
                    shapes = f"{list(column[0].shape)}, and at turn {turn} it is {list(row.shape)}"
                    raise Error(f"a scan output must keep one shape, but it was {shapes}")
                column.append(self._store.on_host(row))
        self._bind(loop.body.inputs[1:], carried)
        for info, column, shape in zip(loop.stacks, columns, loop.empty_shapes, strict=True):
            self._bind([info], [np.stack(column) if column else self._empty(info, shape)])

    def _empty(self, info: TensorInfo, shape: Shape) -> Array:
        sizes = Sizes(Signature((), ()), self.dims, {})
        return np.empty([sizes[size] for size in shape], info.dtype.numpy)
