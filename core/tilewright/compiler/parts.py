"""Compiles a model that has branches or loops, a part at a time. The parts share one block of weights."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.compiler.pipeline import compile_with_report
from tilewright.compiler.records import Choices
from tilewright.compiler.weights import WeightPacker
from tilewright.dispatch import plugins
from tilewright.graph.divide import Divided
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.flow import FlowExecutable
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options
from tilewright.runtime.plan import Plan


def compile_parts(
    model: Divided, options: Options, progress: Callable[[int, int, str], None] | None
) -> Artifact | Model:
    backend, target = plugins.installed().resolve(options)
    if backend.interpreter is not None:
        plan = Plan(model.signature, (), tuple(Plan(part.signature(), ()) for part in model.parts), model.main)
        sides = ((part.inputs, part.counts, part.outputs) for part in model.parts)
        executables = [backend.interpreter(*([*side.values()] for side in each)) for each in sides]
        return Model(model.signature, FlowExecutable(plan, executables), str(target), target.threads)
    weights, choices = WeightPacker(), Choices.of(options, target)
    parts = [
        compile_with_report(part, backend, target, choices=choices, progress=progress, pack=weights).artifact
        for part in model.parts
    ]
    plan = Plan(model.signature, (), tuple(part.plan for part in parts), model.main)
    code = {f"{n}.{name}": code for n, part in enumerate(parts) for name, code in part.code.items()}
    warnings = () if choices is None else choices.warnings()
    artifact = Artifact(plan, code, weights.weights(), str(target), target.threads, parts[0].loader, warnings=warnings)
    artifact.warn()
    return artifact
