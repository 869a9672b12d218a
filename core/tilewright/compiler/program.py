"""Collects a model's kernel launches, then places its buffers, packs its weights and generates its code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.dispatch.backend import Backend
from tilewright.evaluate import evaluate
from tilewright.graph.graph import is_constant
from tilewright.graph.memory import Lifetime, plan_arena
from tilewright.ir.index import ZERO, Index, as_index, maximum, volume
from tilewright.ir.kernel import FlatKernel
from tilewright.ir.tensor import Array, Tensor, stages
from tilewright.lower import lower
from tilewright.lower.buffers import aligned
from tilewright.runtime import memory
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.plan import Launch, Phase, Place, Plan, Signature, Space
from tilewright.schedule import Schedule
from tilewright.target import Target


@dataclass(eq=False)
class KernelSource:
    schedule: Schedule
    label: str


@dataclass(frozen=True)
class Packed:
    """A constant argument: `recipe` evaluated with these constants in place of its placeholders."""

    recipe: Tensor
    constants: tuple[tuple[Tensor, Tensor], ...] = ()

    def value(self) -> Array:
        return evaluate([self.recipe], {stand_in: evaluate([actual])[0] for stand_in, actual in self.constants})[0]


Argument = Tensor | Packed


def argument_for(tensor: Tensor, actual: Mapping[Tensor, Tensor]) -> Argument:
    """What to pass for a kernel's input, given the tensors that its placeholders stand for."""
    if tensor in actual:
        return actual[tensor]
    leaves = dict.fromkeys(x for stage in stages([tensor]) for x in stage.inputs if x in actual)
    return Packed(tensor, tuple((leaf, actual[leaf]) for leaf in leaves))


@dataclass(frozen=True)
class _Step:
    kernel: KernelSource
    arguments: list[Argument]
    label: str
    phase: int


class Program:
    def __init__(self, signature: Signature, inputs: Sequence[Tensor]) -> None:
        self._signature = signature
        self._steps: list[_Step] = []
        self._phase = 0
        self._owners: dict[Tensor, Tensor] = {}
        self._homes: dict[object, Place] = {x: Place(Space.CALLER, as_index(n)) for n, x in enumerate(inputs)}
        """The tensors that live outside the arena: the inputs, the counts and the outputs."""
        self._results = [Place(Space.CALLER, as_index(len(inputs) + n)) for n in range(len(signature.outputs))]
        self._results[:0] = [Place(Space.SIZES, as_index(8 * signature.dims.index(d))) for d, _ in signature.counted]

    def alias(self, view: Tensor, source: Tensor) -> None:
        self._owners[view] = self._owners.get(source, source)

    def launch(self, kernel: KernelSource, inputs: Sequence[Argument], outputs: Sequence[Tensor], label: str) -> None:
        owners = (self._owners.get(x, x) if isinstance(x, Tensor) else x for x in (*inputs, *outputs))
        arguments = [Packed(x) if isinstance(x, Tensor) and is_constant(x) else x for x in owners]
        self._steps.append(_Step(kernel, arguments, label, self._phase))

    def claim(self, result: Tensor, position: int) -> bool:
        """Have one of the counts and outputs computed straight into its home, unless it has another."""
        owner = self._owners.get(result, result)
        if is_constant(owner) or owner in self._homes:
            return False
        self._homes[owner] = self._results[position]
        return True

    def end_phase(self) -> None:
        self._phase += 1

    def finish(self, backend: Backend, target: Target, progress: Callable[[int, int, str], None] | None) -> Artifact:
        assert backend.codegen is not None
        sources = list(dict.fromkeys(step.kernel for step in self._steps))
        report = progress or (lambda done, total, what: None)
        kernels: dict[KernelSource, FlatKernel] = {}

        def lowered() -> Iterator[FlatKernel]:
            for number, source in enumerate(sources):
                report(number, len(sources) + 1, source.label)
                kernels[source] = lower(source.schedule.tree, target, f"kernel{number}")
                yield kernels[source]

        objects = backend.codegen.compile(lowered(), len(sources), target)
        report(len(sources), len(sources) + 1, "weights")
        weights, places = self._pack_weights()
        plan = self._plan(kernels, places)
        code = backend.codegen.link(plan, dict(zip((k.name for k in kernels.values()), objects, strict=True)), target)
        report(len(sources) + 1, len(sources) + 1, "done")
        return Artifact(plan, code, weights, str(target), target.threads, backend.codegen.loader)

    def _pack_weights(self) -> tuple[Array, dict[Argument, Place]]:
        offsets: dict[Packed, int] = {}
        total = 0
        for packed in (x for step in self._steps for x in step.arguments if isinstance(x, Packed)):
            if packed not in offsets:
                offsets[packed], total = total, total + _bytes(packed.recipe).const
        weights = memory.allocate(total, "the weights")
        for packed, offset in offsets.items():
            value = packed.value()
            np.copyto(weights[offset : offset + value.nbytes].view(value.dtype).reshape(value.shape), value)
        return weights, {packed: Place(Space.WEIGHTS, as_index(offset)) for packed, offset in offsets.items()}

    def _plan(self, kernels: Mapping[KernelSource, FlatKernel], weights: Mapping[Argument, Place]) -> Plan:
        places = dict(self._homes)
        places.update(weights.items())
        lives: dict[object, Lifetime] = {}
        worker_bytes = [ZERO] * (self._phase + 1)
        for number, step in enumerate(self._steps):
            for x in step.arguments:
                if x in lives:
                    lives[x] = replace(lives[x], last=number)
                elif isinstance(x, Tensor) and x not in places:
                    lives[x] = Lifetime(_bytes(x), number, number, step.phase)
            if kernels[step.kernel].workspace_bytes is not ZERO:
                lives[number] = Lifetime(kernels[step.kernel].workspace_bytes, number, number, step.phase)
            worker_bytes[step.phase] = maximum(worker_bytes[step.phase], kernels[step.kernel].worker_bytes)
        offsets, arena_bytes = plan_arena(list(lives.values()), self._phase + 1)
        places |= {key: Place(Space.ARENA, offset) for key, offset in zip(lives, offsets, strict=True)}
        launches: list[list[Launch]] = [[] for _ in arena_bytes]
        for number, step in enumerate(self._steps):
            kernel, workspace = kernels[step.kernel], places[number].position if number in places else ZERO
            arguments, dims = tuple(places[x] for x in step.arguments), tuple(dim.index for dim in kernel.dims)
            sites = tuple(site.message for site in kernel.sites)
            launches[step.phase].append(Launch(kernel.name, arguments, dims, workspace, sites, step.label))
        return Plan(self._signature, tuple(map(Phase, map(tuple, launches), arena_bytes, worker_bytes)))


def _bytes(tensor: Tensor) -> Index:
    return aligned(volume(tensor.shape) * tensor.dtype.bytes)
