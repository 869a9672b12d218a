"""Turns a model's programs into an artifact: it lowers their kernels, packs their weights and writes the Plan."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.compiler.program import LoweredSteps, Program
from tilewright.compiler.progress import Progress
from tilewright.compiler.steps import KernelSource
from tilewright.compiler.storage import choose_storage
from tilewright.compiler.weights import WeightPacker
from tilewright.dispatch.backend import Backend
from tilewright.errors import LimitError
from tilewright.ir.kernel import FlatKernel
from tilewright.lower import Stored, lower
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.plan import Plan, RunPart, Signature, Statements, input_buffer
from tilewright.runtime.planning import with_parts_replaced
from tilewright.target import Target

_StoredKernel = tuple[KernelSource, tuple[Stored, ...]]
"""A kernel, and how its arguments are stored."""


def link_program(program: Program, backend: Backend, target: Target) -> Artifact:
    """Return the artifact of a model that is one program."""
    return link_programs(program.signature, (RunPart(0),), [program], backend, target, None)[0]


def link_programs(
    signature: Signature,
    body: Statements,
    programs: Sequence[Program],
    backend: Backend,
    target: Target,
    progress: Progress | None,
) -> tuple[Artifact, LoweredSteps]:
    """`body` runs the programs, each as the part with its number. They share their kernels and their weights."""
    codegen = backend.codegen
    assert codegen is not None
    report = progress or (lambda done, total, what: None)
    steps = [step for program in programs for step in program.steps]
    storage = choose_storage(steps, {x for program in programs for x in program.homes}, target)
    stored_kernels = {step: (step.kernel.original, storage.forms(step)) for step in steps}
    flat: dict[_StoredKernel, list[FlatKernel]] = {stored: [] for stored in stored_kernels.values()}
    total = len(flat) + 2
    packer = WeightPacker()
    pack_once = functools.cache(functools.partial(packer.add, storage.weights))

    def lower_all() -> Iterator[FlatKernel]:
        for number, (source, forms) in enumerate(flat):
            report(number, total, source.label)
            try:
                made = lower(source.tree, target, f"kernel{number}", dict(zip(source.parameters, forms, strict=True)))
            except LimitError as problem:
                raise LimitError(f"{source.label}: {problem}") from None
            flat[source, forms] += made
            yield from made
        report(total - 2, total, "weights")
        pack_once()  # While the code generator's workers catch up.

    objects = codegen.compile(lower_all(), len(flat), target)
    lowered = LoweredSteps({step: flat[stored] for step, stored in stored_kernels.items()}, storage, pack_once())
    plan = _write_plan(signature, body, programs, lowered)
    report(total - 1, total, "linking")
    names = (kernel.name for made in flat.values() for kernel in made)
    code = codegen.link(plan, dict(zip(names, objects, strict=True)), target)
    report(total, total, "done")
    return Artifact(plan, code, packer.weights(), str(target), target.threads, codegen.loader), lowered


def _write_plan(signature: Signature, body: Statements, programs: Sequence[Program], lowered: LoweredSteps) -> Plan:
    already_checked = {check.condition for check in signature.initial_checks}
    parts = []
    for program in programs:
        checks = (replace(x) for x in program.signature.initial_checks if x.condition not in already_checked)
        parts.append((*checks, *program.statements(lowered)))
    updated = {buffer for program in programs for buffer in program.updated}
    positions = tuple(position for position in range(len(signature.inputs)) if input_buffer(position) in updated)
    return Plan(signature, with_parts_replaced(body, parts), positions)
