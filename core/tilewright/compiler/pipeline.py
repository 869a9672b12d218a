"""From a graph to something that runs.

A model with branches or loops comes as several plain graphs, and any other model is one. Each graph goes through the
passes in `graph/passes.py`, and each group of nodes that they leave becomes a kernel. `linking.py` does the rest.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright import ops
from tilewright.compiler.choosing import Forced
from tilewright.compiler.keeping import KeptResults
from tilewright.compiler.linking import link_programs
from tilewright.compiler.program import Program
from tilewright.compiler.progress import Progress
from tilewright.compiler.records import Choices
from tilewright.compiler.report import FusedKernel, Report
from tilewright.compiler.scheduling import Scheduler
from tilewright.compiler.steering import Steering
from tilewright.compiler.steps import Step
from tilewright.dispatch import plugins
from tilewright.dispatch.backend import Backend
from tilewright.errors import LimitError
from tilewright.graph.divide import Divided
from tilewright.graph.fuse import Group
from tilewright.graph.graph import Graph, is_node
from tilewright.graph.passes import as_imported, optimise
from tilewright.graph.state import with_state
from tilewright.ir.tensor import Tensor
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.model import Executable, Model
from tilewright.runtime.on_parts import LoadedPart, PartsExecutable
from tilewright.runtime.options import Options
from tilewright.runtime.plan import Plan
from tilewright.runtime.state import CopyingBack, require_pairs
from tilewright.target import Target


def compile_graph(
    model: Graph | Divided,
    options: Options,
    *,
    forced: Forced | None = None,
    progress: Progress | None = None,
    is_for_cache: bool = False,
) -> Artifact | Model:
    """A target that interprets has nothing to store, so it gives a model at once."""
    backend, target = plugins.installed().resolve(options)
    if options.state:
        require_pairs(model.signature(), options.state)
        model = with_state(model, options) if isinstance(model, Graph) else model
    if backend.interpreter is None:
        cache_options = options if is_for_cache else None
        steering = Steering(forced=forced, choices=Choices.of(options, target), cache_options=cache_options)
        return compile_with_report(model, backend, target, steering, progress).artifact
    signature = model.signature()
    Scheduler(plugins.installed(), target, forced).require_forced_was_used()
    if isinstance(model, Graph):
        executable = _interpreted(model, backend, target)
    else:
        parts = [LoadedPart(part.signature(), _interpreted(part, backend, target)) for part in model.parts]
        executable = PartsExecutable(Plan(signature, model.body), parts)
    return Model(signature, executable, str(target), target.threads)


def _interpreted(graph: Graph, backend: Backend, target: Target) -> Executable:
    assert backend.interpreter is not None
    graph = as_imported(graph, target)
    inputs = [*graph.inputs.values()]
    executable = backend.interpreter(inputs, [*graph.counts.values()], graph.results[len(graph.counts) :])
    return CopyingBack(executable, [*map(inputs.index, graph.updates)]) if graph.updates else executable


def compile_with_report(
    model: Graph | Divided, backend: Backend, target: Target, steering: Steering, progress: Progress | None = None
) -> Report:
    thread_limit = None
    while True:
        try:
            return replace(_compile(model, backend, target, steering, progress), thread_limit=thread_limit)
        except LimitError as problem:
            another = steering.target_after(problem, target)
            if another is None:
                raise
            if another is not target:
                target, thread_limit = another, problem.threads


def _compile(
    model: Graph | Divided, backend: Backend, target: Target, steering: Steering, progress: Progress | None
) -> Report:
    divided = Divided.of(model)
    scheduler = Scheduler(plugins.installed(), target, steering.forced)
    kept = KeptResults() if steering.keeps_results else None
    parts = []
    if progress is not None:
        progress(0, 1, "optimising the graph")
    for graph in divided.parts:
        signature = divided.whole if isinstance(model, Graph) else graph.signature()
        program = Program(signature, [*graph.inputs.values()], [*graph.inputs, *graph.outputs])
        parts.append(_PartCompiler(program, scheduler, steering, kept))
        parts[-1].add_kernels(*optimise(graph, target, scheduler))
    scheduler.require_forced_was_used()

    signature, body = (divided.whole, divided.body) if kept is None else kept.added_to(divided.whole, divided.body)
    programs = [part.program for part in parts]
    artifact, lowered = link_programs(signature, body, programs, backend, target, progress, steering.cache_options)
    if steering.choices is not None:
        artifact = replace(artifact, warnings=steering.choices.warnings())
        artifact.warn()

    kernels: list[FusedKernel] = []
    for number, part in enumerate(parts):
        for group, step in part.steps.items():
            buffers = part.program.buffers(step, [*group.inputs, *group.results], lowered)
            kernels.append(FusedKernel(len(kernels), number, group, step.kernel, lowered.kernels[step], buffers))
    optimised = replace(divided, parts=[part.graph for part in parts])
    return Report(artifact, backend, target, optimised, kernels, scheduler.verdicts, None, kept)


class _PartCompiler:
    """Adds the kernels of one plain graph to its program."""

    def __init__(self, program: Program, scheduler: Scheduler, steering: Steering, kept: KeptResults | None) -> None:
        self.program = program
        self.steps: dict[Group, Step] = {}
        self._scheduler = scheduler
        self._steering = steering
        self._kept = kept

    def add_kernels(self, graph: Graph, groups: list[Group]) -> None:
        """`graph` has been through its passes, and `groups` are its nodes in an order in which they can run."""
        self.graph = graph
        program = self.program
        pending = iter(groups)
        ready = set(graph.inputs.values())
        for x in graph.inputs.values():
            self._keep(x)
        handed_back = len(graph.counts) + len(graph.outputs)
        for position, result in enumerate(graph.results):  # The counts come first, and each ends a phase.
            while is_node(result) and result not in ready:
                group = next(pending)
                if group.is_view:
                    program.alias(group.result, group.inputs[0])
                else:
                    self._add_kernel(group)
                ready.update(group.results)
            if position < handed_back and not program.claim(result, position):
                # It is an input, a constant or another result.
                copy = ops.copy(result)
                self._add_kernel(Group([copy]))
                program.claim(copy, position)
            if position < len(graph.counts):
                program.end_phase()
        for buffer, update in graph.updates.items():
            if not program.shares_memory(update, buffer):  # A rewrite has made it something that is not done in place.
                self._add_kernel(Group([ops.copy(update)]), over=buffer)
        if self._kept is not None:
            self._kept.end_part(program, self._launch_node)

    def _add_kernel(self, group: Group, over: Tensor | None = None) -> None:
        """The result is written `over` another tensor's memory, if one is given or the group overwrites one."""
        if (target := over or group.overwrites) is not None:
            self.program.update(group.result, target)
        self.steps[group] = self._launch(group)
        for result in group.results:
            self._keep(result)

    def _keep(self, tensor: Tensor) -> None:
        if self._kept is not None:
            self._kept.keep(self.program, tensor, self._launch_node)

    def _launch(self, group: Group) -> Step:
        kernel, arguments = self._steering.kernel_for(self._scheduler, group)
        return self.program.launch(kernel, arguments, group.results, group.label)

    def _launch_node(self, node: Tensor) -> None:
        kernel, arguments = self._scheduler.kernel_for(Group([node]), None)
        self.program.launch(kernel, arguments, [node], "a kept result")
