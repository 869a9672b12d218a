"""The first job: compile the model, see where it spends its time, and cut out each distinct kernel with its data."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright import ops
from tilewright.compiler.keeping import Observed
from tilewright.compiler.log import KernelShapes
from tilewright.compiler.records import kernel_key
from tilewright.compiler.report import FusedKernel, Report
from tilewright.compiler.scheduling import Scheduler
from tilewright.dispatch import plugins
from tilewright.dispatch.knobs import Candidate, Knobs
from tilewright.dispatch.template import Template
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.graph.divide import Divided
from tilewright.graph.fuse import Group
from tilewright.graph.graph import Graph, call_of, is_constant, reapply, stages_of
from tilewright.ir.index import as_index, given_dims
from tilewright.ir.tensor import Array, placeholder
from tilewright.runtime.model import KernelTime, Model
from tilewright.runtime.options import Options
from tilewright.runtime.sizes import Sizes
from tilewright.tools.inspection import reports, work
from tilewright.tools.inspection.timing import seconds_for
from tilewright.tools.sandbox import Parcel
from tilewright.tools.tuning.shipping import pack
from tilewright.tools.tuning.space import Space
from tilewright.tools.tuning.trial import Sample, Specimen
from tilewright.tools.tuning.workers import Settings

Feeds = Mapping[str, Array]
_LEAST_SHARE = 0.002


@dataclass
class Subject:
    """A model to tune, and inputs for each set of sizes."""

    graph: Graph | Divided
    feeds: Sequence[Feeds]
    settings: Settings
    default: tuple[Report, Model] | None = field(default=None, repr=False)
    """The build with default configs, which a worker keeps between jobs."""


@dataclass(frozen=True, eq=False)
class Task:
    """One distinct kernel of the model."""

    key: str
    nodes: Sequence[str]
    count: int
    share: float
    """The share of the model's time that all its uses take."""
    shapes: tuple[KernelShapes, ...]
    space: Space
    specimen: Parcel

    @property
    def label(self) -> str:
        return reports.brief(self.nodes)


@dataclass(frozen=True)
class Survey:
    tasks: list[Task]
    compile_seconds: float
    run_seconds: float
    """The time of one run at each set of sizes, added up."""
    warnings: list[str]


def survey(subject: Subject) -> Survey:
    """Compile and profile the model, and make a task of each distinct kernel that is worth tuning."""
    options = Options.checked(**subject.settings)
    start = time.perf_counter()
    report = reports.report_on(subject.graph, options, keep_results=True)
    model = report.artifact.open(options.device)
    compile_seconds = time.perf_counter() - start
    run_seconds = 0.0
    kernels = defaultdict[str, list[FusedKernel]](list)
    shares = Counter[str]()
    for kernel in report.kernels:
        kernels[kernel_key(kernel.group)].append(kernel)
    runs: list[Sequence[Observed | None]] = []
    for feeds in subject.feeds:
        parts = reports.observed(report, model.run(feeds))
        runs.append(parts)
        run_seconds += min(seconds_for(model.run, feeds) for _ in range(3))
        if model.has_clock:
            times = seconds_by_kernel(report, [model.profile(feeds) for _ in range(3)])
            costs = {key: float(seconds.min()) for key, seconds in times.items()}
        else:
            costs = {key: sum(_work(kernel, parts[kernel.part]) for kernel in same) for key, same in kernels.items()}
        for key, cost in costs.items():
            shares[key] += cost / (sum(costs.values()) or 1) / len(subject.feeds)  # type: ignore[assignment]

    arena_bytes = max((_arena_bytes(report, part.sizes) for parts in runs for part in parts if part), default=0)
    footprint = report.artifact.weights.size + arena_bytes if len(report.kernels) > 1 else 0
    tasks = []
    warnings = list[str]()
    for key, share in shares.most_common():
        if share >= _LEAST_SHARE:
            kernel = max(kernels[key], key=lambda kernel: sum(parts[kernel.part] is not None for parts in runs))
            seen = [part for parts in runs if (part := parts[kernel.part]) is not None]
            specimen = _cut_out(kernel, report, seen, subject.settings, footprint)
            if (space := _space(kernel, specimen, report, warnings)).size() > 1:
                shapes = tuple(_shapes(kernel.group, sizes) for _, sizes in seen)
                parcel = pack(specimen, [*specimen.copies, *specimen.group.nodes], counts=False)
                tasks.append(Task(key, reports.nodes_of(kernel), len(kernels[key]), share, shapes, space, parcel))
    return Survey(tasks, compile_seconds, run_seconds, list(dict.fromkeys(warnings)))


def seconds_by_kernel(report: Report, profiles: Sequence[Sequence[KernelTime]]) -> dict[str, Array]:
    """For each distinct kernel, the time of all its uses in each run."""
    keys = {launch.name: kernel_key(kernel.group) for kernel in report.kernels for launch in kernel.launches}
    totals = {key: np.zeros(len(profiles)) for key in keys.values()}
    for step, seconds in zip(profiles[0], np.transpose([[x.seconds for x in run] for run in profiles]), strict=True):
        if step.kernel in keys:
            totals[keys[step.kernel]] += seconds
    return totals


def _work(kernel: FusedKernel, part: Observed | None) -> float:
    """Estimate a kernel's cost where there is no clock. A byte counts as four operations."""
    return 0 if part is None else work.count_flops(kernel, part.sizes) + 4 * work.count_bytes(kernel, part.sizes)


def _arena_bytes(report: Report, sizes: Sizes) -> int:
    """Return the size of the largest arena among the phases that these sizes are enough to work out."""
    known = (sizes.shape([phase.arena_bytes]) for phase in report.artifact.plan.phases)
    return max((size for (size,) in filter(None, known)), default=0)


def _shapes(group: Group, sizes: Sizes) -> KernelShapes:
    return tuple(tuple(sizes[size] for size in x.shape) for x in (*group.inputs, group.result))


def _cut_out(
    kernel: FusedKernel, report: Report, runs: Sequence[Observed], settings: Settings, footprint: int
) -> Specimen:
    """Copy a kernel out of its model, with the inputs that it had there.

    A tensor that the model keeps in float16 or in a texture passes through a copy, so that it is kept so here too.
    """
    group = kernel.group
    given = [x for x in kernel.group.inputs if not is_constant(x)]
    stored = {x: buffer for x, buffer in kernel.buffers.items() if buffer.texture or buffer.dtype is not x.dtype}
    inputs = [placeholder(x.shape, x.dtype, f"x{n}") for n, x in enumerate(given)]
    new = {x: ops.copy(own) if x in stored else own for x, own in zip(given, inputs, strict=True)}
    for node in group.nodes:
        new[node] = reapply(node, [new.get(x, x) for x in call_of(node).inputs])
    used = (dim for node in group.nodes for stage in stages_of(node) for dim in stage.dims)
    dims = sorted(given_dims(used), key=lambda dim: dim.name)
    dims += given_dims(dim for x in inputs for size in x.shape for dim in as_index(size).uses) - {*dims}
    owner = kernel.source.uses[0].owner
    samples = []
    for known, sizes in runs:
        arrays = [np.array(x, order="C") for x in evaluate(given, known, sizes.values)]
        samples.append(Sample(arrays, {dim: sizes.values[dim] for dim in dims}))
    return Specimen(
        group=Group([new[node] for node in group.nodes], group.anchor and new[group.anchor]),
        template=owner.full_name if isinstance(owner, Template) else None,
        inputs=inputs,
        copies=[new[x] for x in given if x in stored],
        is_result_copied=group.result in stored,
        in_float16={new[x] for x, buffer in stored.items() if x in new and buffer.dtype is not x.dtype},
        samples=samples,
        settings=settings,
        thread_limit=report.thread_limit,
        footprint=footprint,
    )


def _space(kernel: FusedKernel, specimen: Specimen, report: Report, warnings: list[str]) -> Space:
    """The candidates for a kernel: the configs of each template or rule that accepts it."""
    registry = plugins.installed()
    first = kernel.source.uses[0]
    group = specimen.group
    scheduler = Scheduler(registry, report.target, None)
    owners = {first.owner.full_name: first.knobs}

    def knobs(name: str) -> Knobs:
        if not isinstance(first.owner, Template) or group.anchor is None:
            return scheduler.kernel_for(group, None, Candidate(name))[0].uses[0].knobs
        workload = scheduler.workload(call_of(group.anchor))
        return scheduler.substitute(name, first.owner, workload).knobs(workload)

    for rival in registry.candidates(first.owner.op, report.target):
        try:
            owners[rival.full_name] = first.knobs if rival is first.owner else knobs(rival.full_name)
        except Error:  # It declines.
            continue
        except Exception as problem:
            warnings.append(f"{rival} is left out, as it raises {type(problem).__name__}: {problem}")
    return Space.of(owners)
