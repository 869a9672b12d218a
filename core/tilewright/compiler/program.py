"""Collects a model's kernel launches, then places its buffers, packs its weights and generates its code."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.compiler.progress import Progress
from tilewright.compiler.steps import Argument, KernelSource, Packed, Step
from tilewright.compiler.storage import choose_storage
from tilewright.compiler.weights import WeightPacker, room
from tilewright.dispatch.backend import Backend
from tilewright.errors import LimitError
from tilewright.graph.graph import is_constant
from tilewright.graph.memory import Lifetime, plan_arena
from tilewright.ir.index import ZERO, Index, as_index, maximum
from tilewright.ir.kernel import Buffer, FlatKernel
from tilewright.ir.tensor import Tensor
from tilewright.lower import Stored, lower
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.plan import Launch, LaunchGrid, Phase, Place, Plan, Signature, Space, TensorInfo
from tilewright.target import Target

_Variant = tuple[KernelSource, tuple[Stored, ...]]
"""A kernel, and how its arguments are stored."""
Pack = WeightPacker


class Program:
    def __init__(self, signature: Signature, inputs: Sequence[Tensor]) -> None:
        self._signature = signature
        self._steps: list[Step] = []
        self.lowered: dict[Step, list[FlatKernel]] = {}
        """What each step launches, once the program is finished."""
        self._phase = 0
        self._owners: dict[Tensor, Tensor] = {}
        self._homes: dict[object, Place] = {x: Place(Space.CALLER, as_index(n)) for n, x in enumerate(inputs)}
        """The tensors that live outside the arena: the inputs, the counts and the outputs."""
        dims = len(signature.dims)
        self._results = [Place(Space.SIZES, as_index(8 * n)) for n in range(dims - len(signature.counted), dims)]
        self._results += [Place(Space.CALLER, as_index(len(inputs) + n)) for n in range(len(signature.outputs))]

    def alias(self, view: Tensor, source: Tensor) -> None:
        self._owners[view] = self._owners.get(source, source)

    def launch(self, kernel: KernelSource, inputs: Sequence[Argument], outputs: Sequence[Tensor], label: str) -> Step:
        owners = (self._owners.get(x, x) if isinstance(x, Tensor) else x for x in (*inputs, *outputs))
        arguments = [Packed(x) if isinstance(x, Tensor) and is_constant(x) else x for x in owners]
        self._steps.append(Step(kernel, arguments, label, self._phase))
        return self._steps[-1]

    def claim(self, result: Tensor, position: int) -> bool:
        """Have one of the counts and outputs computed straight into its home, unless it has another."""
        owner = self._owners.get(result, result)
        if is_constant(owner) or owner in self._homes:
            return False
        self._homes[owner] = self._results[position]
        return True

    def add_output(self, result: Tensor, name: str) -> None:
        """One more than the signature had."""
        inputs, outputs = self._signature.inputs, self._signature.outputs
        self._homes[result] = Place(Space.CALLER, as_index(len(inputs) + len(outputs)))
        self._signature = replace(self._signature, outputs=(*outputs, TensorInfo(name, result.dtype, result.shape)))

    def end_phase(self) -> None:
        self._phase += 1

    def finish(self, backend: Backend, target: Target, progress: Progress | None, pack: Pack | None) -> Artifact:
        packer = pack or WeightPacker()
        assert backend.codegen is not None
        self._storage = choose_storage(self._steps, self._homes, target)
        variants = {step: (step.kernel, self._storage.forms(step)) for step in self._steps}
        kernels: dict[_Variant, list[FlatKernel]] = {variant: [] for variant in variants.values()}
        report = progress or (lambda done, total, what: None)

        def lowered() -> Iterator[FlatKernel]:
            for number, (source, forms) in enumerate(kernels):
                report(number, len(kernels) + 2, source.label)
                storage = dict(zip(source.parameters, forms, strict=True))
                try:
                    made = lower(source.tree, target, f"kernel{number}", storage)
                except LimitError as problem:
                    raise LimitError(f"{source.label}: {problem}") from None
                kernels[source, forms] += made
                yield from made
            report(len(kernels), len(kernels) + 2, "weights")
            packed()  # While the code generator's workers catch up.

        packed = functools.cache(functools.partial(packer.add, self._storage.weights))
        objects = backend.codegen.compile(lowered(), len(kernels), target)
        offsets = packed()
        self.lowered = {step: kernels[variant] for step, variant in variants.items()}
        plan = self._plan([(step, kernel) for step, made in self.lowered.items() for kernel in made], offsets)
        report(len(kernels) + 1, len(kernels) + 2, "linking")
        names = (kernel.name for made in kernels.values() for kernel in made)
        code = backend.codegen.link(plan, dict(zip(names, objects, strict=True)), target)
        report(len(kernels) + 2, len(kernels) + 2, "done")
        return Artifact(plan, code, packer.weights(), str(target), target.threads, backend.codegen.loader)

    def buffers(self, step: Step, tensors: Sequence[Tensor]) -> dict[Tensor, Buffer]:
        """Once the program is finished: the buffers by which a step is given these tensors."""
        given = (buffer for kernel in self.lowered[step] for buffer in kernel.arguments)
        arguments = self._storage.arguments(step)
        found = {arguments[buffer.position]: buffer for buffer in given if buffer.position is not None}
        return {x: found[owner] for x in tensors if (owner := self._owners.get(x, x)) in found}

    def _plan(self, launches: Sequence[tuple[Step, FlatKernel]], weights: Mapping[Packed, int]) -> Plan:
        def owner(step: Step, buffer: Buffer) -> object:
            return (step, buffer) if buffer.position is None else self._storage.arguments(step)[buffer.position]

        places = dict(self._homes)
        places.update((packed, Place(Space.WEIGHTS, as_index(offset))) for packed, offset in weights.items())
        lives: dict[object, Lifetime] = {}
        worker_bytes = [ZERO] * (self._phase + 1)
        for number, (step, kernel) in enumerate(launches):
            for buffer in kernel.arguments:
                if (key := owner(step, buffer)) in lives:
                    lives[key] = replace(lives[key], last=number)
                elif key not in places:
                    kind = buffer.texture and (buffer.texture, buffer.dtype)
                    lives[key] = Lifetime(room(_bytes(buffer)), number, number, step.phase, kind)
            if kernel.workspace_bytes is not ZERO:
                lives[number] = Lifetime(kernel.workspace_bytes, number, number, step.phase)
            worker_bytes[step.phase] = maximum(worker_bytes[step.phase], kernel.worker_bytes)
        offsets, arena_bytes = plan_arena(list(lives.values()), self._phase + 1)
        places |= {key: Place(Space.ARENA, offset) for key, offset in zip(lives, offsets, strict=True)}

        phases: list[list[Launch]] = [[] for _ in arena_bytes]
        for number, (step, kernel) in enumerate(launches):
            arguments = tuple(
                replace(places[owner(step, b)], bytes=_bytes(b), texture=b.texture and (b.texture, b.dtype))
                for b in kernel.arguments
            )
            dims = tuple(dim.index for dim in kernel.dims)
            workspace = places[number].position if number in places else ZERO
            sites = tuple(site.message for site in kernel.sites)
            grid = None if (g := kernel.grid) is None else LaunchGrid(g.blocks, g.threads, g.reach)
            phases[step.phase].append(Launch(kernel.name, arguments, dims, workspace, sites, step.label, grid))
        return Plan(self._signature, tuple(map(Phase, map(tuple, phases), arena_bytes, worker_bytes)))


def _bytes(buffer: Buffer) -> Index:
    return buffer.size * buffer.dtype.bytes
