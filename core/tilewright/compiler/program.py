"""Collects the kernel launches of one plain graph, and places the buffers that they use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.compiler.steps import Argument, KernelSource, Packed, Step
from tilewright.compiler.storage import StorageChooser
from tilewright.compiler.weights import room
from tilewright.graph.graph import is_constant
from tilewright.graph.memory import Lifetime, plan_arena
from tilewright.ir.index import ZERO, Index, as_index, maximum
from tilewright.ir.kernel import Buffer, FlatKernel, Grid
from tilewright.ir.tensor import Tensor
from tilewright.runtime import planning
from tilewright.runtime.plan import (
    ARENA,
    WEIGHTS,
    Launch,
    LaunchGrid,
    Phase,
    Place,
    Signature,
    Statements,
    TensorInfo,
    input_buffer,
    output_buffer,
)


@dataclass(frozen=True)
class LoweredSteps:
    """What became of the steps of a model's programs."""

    kernels: Mapping[Step, Sequence[FlatKernel]]
    """A step launches one kernel on a CPU, and one for each loop nest on a GPU."""
    storage: StorageChooser
    offsets: Mapping[Packed, int]
    """Where each constant lies among the weights."""


class Program:
    def __init__(self, signature: Signature, inputs: Sequence[Tensor], buffers: Sequence[str] | None = None) -> None:
        """`buffers` hold the inputs and then the outputs. By default they are those of the model's caller."""
        if buffers is None:
            buffers = [*map(input_buffer, range(len(inputs))), *map(output_buffer, range(len(signature.outputs)))]
        self.signature = signature
        self.steps: list[Step] = []
        self.homes: dict[object, str] = dict(zip(inputs, buffers, strict=False))
        """The buffers of the tensors that live outside the arena: the inputs, the counts and the outputs."""
        self.updated: set[str] = set()
        """The buffers of the inputs that kernels write to."""
        self._outputs = list(buffers[len(inputs) :])
        self._results = [*(planning.count_buffer(dim) for dim, _ in signature.counted), *self._outputs]
        self._phase = 0
        self._owners: dict[Tensor, Tensor] = {}
        self._written_in: dict[Tensor, int] = {}
        """The phase in which each tensor's memory is first written."""

    def alias(self, view: Tensor, source: Tensor) -> None:
        """Let a tensor be another one's memory, seen with a different shape."""
        self._owners[view] = self._owners.get(source, source)

    def update(self, result: Tensor, target: Tensor) -> None:
        """Have the next launch write `result` over `target`. If that is an input, its caller sees the change."""
        self.alias(result, target)
        if self._owners[result] in self.homes:
            self.updated.add(self.homes[self._owners[result]])

    def shares_memory(self, first: Tensor, second: Tensor) -> bool:
        return self._owners.get(first, first) is self._owners.get(second, second)

    def launch(self, kernel: KernelSource, inputs: Sequence[Argument], outputs: Sequence[Tensor], label: str) -> Step:
        owners = (self._owners.get(x, x) if isinstance(x, Tensor) else x for x in (*inputs, *outputs))
        arguments = [Packed(x) if isinstance(x, Tensor) and is_constant(x) else x for x in owners]
        for output in outputs:
            self._written_in.setdefault(self._owners.get(output, output), self._phase)
        self.steps.append(Step(kernel, arguments, label, self._phase))
        return self.steps[-1]

    def claim(self, result: Tensor, position: int) -> bool:
        """Have one of the counts and outputs computed straight into its buffer.

        Return False if it has another buffer, or if it is computed before this one has any memory.
        """
        owner = self._owners.get(result, result)
        if is_constant(owner) or owner in self.homes:
            return False
        if self._written_in.get(owner, self._phase) < self._reserved_in(position):
            return False
        self.homes[owner] = self._results[position]
        return True

    def _reserved_in(self, position: int) -> int:
        """The phase from which a count or an output has memory, in the statements of `planning.plain_graph`."""
        counts = len(self.signature.counted)
        if position < counts:
            return position
        shape = self.signature.outputs[position - counts].shape
        return self.signature.phase_of(frozenset(used for size in shape for used in as_index(size).uses))

    def add_output(self, result: Tensor, buffer: str) -> None:
        """Compute a new tensor into a buffer of its own, as one more output than the signature had."""
        self.homes[result] = buffer
        self._outputs.append(buffer)
        outputs = (*self.signature.outputs, TensorInfo(buffer, result.dtype, result.shape))
        self.signature = replace(self.signature, outputs=outputs)

    def end_phase(self) -> None:
        self._phase += 1

    def buffers(self, step: Step, tensors: Sequence[Tensor], lowered: LoweredSteps) -> dict[Tensor, Buffer]:
        """Return the buffers by which a step's kernels are given these tensors."""
        given = (buffer for kernel in lowered.kernels[step] for buffer in kernel.arguments)
        arguments = lowered.storage.arguments(step)
        found = {arguments[buffer.position]: buffer for buffer in given if buffer.position is not None}
        return {x: found[owner] for x in tensors if (owner := self._owners.get(x, x)) in found}

    def statements(self, lowered: LoweredSteps) -> Statements:
        """Return the program as statements of a Plan, all but its initial checks."""
        launches = [(step, kernel) for step in self.steps for kernel in lowered.kernels[step]]
        lifetimes: dict[object, Lifetime] = {}
        worker_bytes = [ZERO] * (self._phase + 1)
        for number, (step, kernel) in enumerate(launches):
            for owner, buffer in _arguments(step, kernel, lowered.storage):
                if owner in lifetimes:
                    lifetimes[owner] = replace(lifetimes[owner], last=number)
                elif owner not in self.homes and not isinstance(owner, Packed):
                    kind = buffer.texture and (buffer.texture, buffer.dtype)
                    lifetimes[owner] = Lifetime(room(_bytes(step, buffer)), number, number, step.phase, kind)
            if kernel.workspace_bytes is not ZERO:
                lifetimes[number] = Lifetime(step.kernel.size(kernel.workspace_bytes), number, number, step.phase)
            worker_bytes[step.phase] = maximum(worker_bytes[step.phase], step.kernel.size(kernel.worker_bytes))
        offsets, arena_bytes = plan_arena(list(lifetimes.values()), self._phase + 1)
        in_arena = dict(zip(lifetimes, offsets, strict=True))

        def place(step: Step, owner: object, buffer: Buffer) -> Place:
            if isinstance(owner, Packed):
                name = WEIGHTS
                offset = as_index(lowered.offsets[owner])
            else:
                name = self.homes.get(owner, ARENA)
                offset = in_arena.get(owner, ZERO)
            return Place(name, offset, _bytes(step, buffer), buffer.texture and (buffer.texture, buffer.dtype))

        by_phase: list[list[Launch]] = [[] for _ in arena_bytes]
        for number, (step, kernel) in enumerate(launches):
            launch = Launch(
                kernel.name,
                tuple(place(step, *argument) for argument in _arguments(step, kernel, lowered.storage)),
                tuple(step.kernel.size(dim.index) for dim in kernel.dims),
                in_arena.get(number, ZERO),
                tuple(site.message for site in kernel.sites),
                step.label,
                None if kernel.grid is None else _launch_grid(step, kernel.grid),
            )
            by_phase[step.phase].append(launch)
        phases = [*map(Phase, map(tuple, by_phase), arena_bytes, worker_bytes)]
        return planning.plain_graph(self.signature, phases, self._outputs)


def _arguments(step: Step, kernel: FlatKernel, storage: StorageChooser) -> Iterator[tuple[object, Buffer]]:
    """Yield each buffer of a kernel, with what it holds: one of the step's arguments, or a temporary of the step."""
    arguments = storage.arguments(step)
    for buffer in kernel.arguments:
        yield (step, buffer) if buffer.position is None else arguments[buffer.position], buffer


def _bytes(step: Step, buffer: Buffer) -> Index:
    return step.kernel.size(buffer.size) * buffer.dtype.bytes


def _launch_grid(step: Step, grid: Grid) -> LaunchGrid:
    reach = None if grid.reach is None else step.kernel.size(grid.reach)
    return LaunchGrid(tuple(map(step.kernel.size, grid.blocks)), grid.threads, reach)
