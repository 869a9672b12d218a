"""Turns a model's programs into an artifact: it lowers their kernels, packs their weights and writes the Plan."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright.compiler.kernel_cache import KernelKeys, from_record, to_record
from tilewright.compiler.program import LoweredSteps, Program
from tilewright.compiler.progress import Progress
from tilewright.compiler.steps import KernelSource
from tilewright.compiler.storage import choose_storage
from tilewright.compiler.weights import WeightPacker
from tilewright.dispatch.backend import Backend, Codegen
from tilewright.errors import LimitError
from tilewright.ir.kernel import FlatKernel
from tilewright.lower import Stored, lower
from tilewright.runtime import cache
from tilewright.runtime.artifact import Artifact, ReusableKernel
from tilewright.runtime.defaults import overrides
from tilewright.runtime.options import Options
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
    cache_options: Options | None = None,
) -> tuple[Artifact, LoweredSteps]:
    """`body` runs the programs, each as the part with its number. They share their kernels and their weights.

    With `cache_options`, kernels come from the cache where it has them, and the artifact lists its own for later.
    """
    codegen = backend.codegen
    assert codegen is not None
    report = progress or (lambda done, total, what: None)
    steps = [step for program in programs for step in program.steps]
    storage = choose_storage(steps, {x for program in programs for x in program.homes}, target)
    stored_kernels = {step: (step.kernel.original, storage.forms(step)) for step in steps}
    names = {stored: f"kernel{number}" for number, stored in enumerate(dict.fromkeys(stored_kernels.values()))}
    keys: dict[_StoredKernel, str] = {}
    if cache_options is not None and overrides(codegen, Codegen, "renamed"):
        keys = _cache_keys(names, KernelKeys(cache_options, target))
    flat, objects = _from_cache(keys, names, codegen)
    missing = [stored for stored in names if stored not in flat]
    total = len(missing) + 2
    packer = WeightPacker()
    pack_once = functools.cache(functools.partial(packer.add, storage.weights))

    def lower_all() -> Iterator[FlatKernel]:
        for number, (source, forms) in enumerate(missing):
            report(number, total, source.label)
            flat[source, forms] = _lowered(source, forms, names[source, forms], target)
            yield from flat[source, forms]
        report(total - 2, total, "weights")
        pack_once()  # While the code generator's workers catch up.

    compiled = codegen.compile(lower_all(), len(missing), target)
    objects |= zip((kernel.name for stored in missing for kernel in flat[stored]), compiled, strict=True)
    lowered = LoweredSteps({step: flat[stored] for step, stored in stored_kernels.items()}, storage, pack_once())
    plan = _write_plan(signature, body, programs, lowered)
    report(total - 1, total, "linking")
    in_order = {kernel.name: objects[kernel.name] for stored in names for kernel in flat[stored]}
    code = codegen.link(plan, in_order, target)
    reusable = {
        key: ReusableKernel(names[stored], to_record(flat[stored][0], stored[0]))
        for stored, key in keys.items()
        if code.get(names[stored]) == objects[names[stored]]  # Linking may have merged it with others.
    }
    report(total, total, "done")
    artifact = Artifact(plan, code, packer.weights(), str(target), target.threads, codegen.loader, kernels=reusable)
    return artifact, lowered


def _cache_keys(kernels: Iterable[_StoredKernel], keys: KernelKeys) -> dict[_StoredKernel, str]:
    return {stored: key for stored in kernels if (key := keys.key(*stored)) is not None}


def _from_cache(
    keys: Mapping[_StoredKernel, str], names: Mapping[_StoredKernel, str], codegen: Codegen
) -> tuple[dict[_StoredKernel, list[FlatKernel]], dict[str, bytes]]:
    """Return the kernels that the cache has, and their code by name."""
    found = cache.load_kernels(keys.values()) if keys else {}
    flat: dict[_StoredKernel, list[FlatKernel]] = {}
    objects = {}
    for stored, key in keys.items():
        if key in found:
            kernel, code = found[key]
            flat[stored] = [from_record(kernel.record, stored[0], names[stored])]
            objects[names[stored]] = codegen.renamed(code, kernel.name, names[stored])
    return flat, objects


def _lowered(source: KernelSource, forms: Sequence[Stored], name: str, target: Target) -> list[FlatKernel]:
    tree = source.tree
    try:
        return lower(tree, target, name, dict(zip(source.parameters, forms, strict=True)))
    except LimitError as problem:
        raise LimitError(f"{source.label}: {problem}") from None


def _write_plan(signature: Signature, body: Statements, programs: Sequence[Program], lowered: LoweredSteps) -> Plan:
    already_checked = {check.condition for check in signature.initial_checks}
    parts = []
    for program in programs:
        checks = (replace(x) for x in program.signature.initial_checks if x.condition not in already_checked)
        parts.append((*checks, *program.statements(lowered)))
    updated = {buffer for program in programs for buffer in program.updated}
    positions = tuple(position for position in range(len(signature.inputs)) if input_buffer(position) in updated)
    return Plan(signature, with_parts_replaced(body, parts), positions)
