"""From a graph to something that runs."""

from __future__ import annotations

import functools
from dataclasses import replace

from tilewright import ops
from tilewright.compiler.models import Progress
from tilewright.compiler.program import Pack, Program
from tilewright.compiler.records import Choices
from tilewright.compiler.report import Fused, Report
from tilewright.compiler.scheduling import Forced, Scheduler
from tilewright.compiler.steps import Step
from tilewright.dispatch import plugins
from tilewright.dispatch.backend import Backend
from tilewright.errors import LimitError
from tilewright.graph.fuse import Group
from tilewright.graph.graph import Graph, is_node
from tilewright.graph.passes import optimise
from tilewright.lower import lowering_for
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options
from tilewright.target import Target


def compile_graph(
    graph: Graph, options: Options, *, forced: Forced | None = None, progress: Progress | None = None
) -> Artifact | Model:
    """A target that interprets has nothing to store, so it gives a model at once."""
    backend, target = plugins.installed().resolve(options)
    if backend.interpreter is None:
        choices = Choices.of(options, target)
        return compile_with_report(graph, backend, target, forced=forced, choices=choices, progress=progress).artifact
    signature = graph.signature()
    Scheduler(plugins.installed(), target, forced).require_forced_was_used()
    executable = backend.interpreter([*graph.inputs.values()], [*graph.counts.values()], [*graph.outputs.values()])
    return Model(signature, executable, str(target), target.threads)


def compile_with_report(
    graph: Graph,
    backend: Backend,
    target: Target,
    *,
    forced: Forced | None = None,
    choices: Choices | None = None,
    progress: Progress | None = None,
    keep_results: bool = False,
    pack: Pack | None = None,
) -> Report:
    """With `keep_results`, each kernel's result is also copied to an output, and these follow the model's own.

    With `pack`, the graph is a part of a model, whose weights and warnings are the caller's to gather.
    """
    while True:
        try:
            return _compile(graph, backend, target, forced, choices, progress, keep_results, pack)
        except LimitError as problem:
            knobs_are_forced = forced is not None and forced.config
            if not knobs_are_forced and (narrower := lowering_for(target).target_within(problem)):
                target = narrower
            elif choices is None or not choices.withdraw(problem):
                raise


def _compile(
    graph: Graph,
    backend: Backend,
    target: Target,
    forced: Forced | None,
    choices: Choices | None,
    progress: Progress | None,
    keep_results: bool,
    pack: Pack | None,
) -> Report:
    signature = graph.signature()
    scheduler = Scheduler(plugins.installed(), target, forced)
    graph, groups = optimise(graph, target, scheduler)
    program = Program(signature, [*graph.inputs.values()])
    pending = iter(groups)
    ready = set(graph.inputs.values())
    steps: dict[Group, Step] = {}

    def launch(group: Group) -> Step:
        template = group.template
        build = functools.partial(scheduler.kernel_for, group, template)
        kernel = build(None) if choices is None or scheduler.is_forced(template) else choices.build(group, build)
        return program.launch(*kernel, [group.result], group.label)

    def add_kernel(group: Group) -> None:
        steps[group] = launch(group)
        if keep_results:
            launch(copy := Group([ops.copy(group.result)]))
            program.add_output(copy.result, f"\0result {len(steps) - 1}")

    for position, result in enumerate(graph.results):  # The counts come first, and each ends a phase.
        while is_node(result) and result not in ready:
            group = next(pending)
            if group.is_view:
                program.alias(group.result, group.inputs[0])
            else:
                add_kernel(group)
            ready.add(group.result)
        if not program.claim(result, position):  # It is an input, a constant or another result.
            add_kernel(copy := Group([ops.copy(result)]))
            program.claim(copy.result, position)
        if position < len(graph.counts):
            program.end_phase()
    scheduler.require_forced_was_used()
    artifact = program.finish(backend, target, progress, pack)
    if choices is not None and pack is None:
        artifact = replace(artifact, warnings=choices.warnings())
        artifact.warn()
    kernels = [
        Fused(n, group, step.kernel, program.lowered[step], program.buffers(step, [*group.inputs, group.result]))
        for n, (group, step) in enumerate(steps.items())
    ]
    return Report(artifact, backend, target, graph, kernels, scheduler.verdicts)
