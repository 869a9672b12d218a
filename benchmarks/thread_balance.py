"""Counts how well the default kernels of some models divide among many threads, on a machine of any size.

    thread_balance.py models/resnet50.onnx models/minilm.onnx --worst 5
    thread_balance.py model.gguf --threads 12 48

Each model is scheduled for each number of threads, and no code is generated. The bound on its speed-up is its work as
scheduled for one thread, over the time that the thread pool would take for its tasks. So it falls with serial nests,
with few or uneven tasks, and with work that a finer cut repeats. It leaves out memory, and the cost of starting a
parallel loop. `task_counts.py` does the counting.

An open batch is 1, and any other open size is 128. A GGUF file is counted for a prompt, and for a token after that.
"""

import argparse
import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tables
import tilewright as tw
from task_counts import Nest, nests_of
from tilewright.compiler.models import as_graph
from tilewright.compiler.scheduling import Scheduler
from tilewright.compiler.steps import KernelSource
from tilewright.dispatch import plugins
from tilewright.dispatch.front_end import FileWithSettings
from tilewright.graph.fuse import Group
from tilewright.graph.graph import Graph, call_of
from tilewright.graph.passes import optimise
from tilewright.graph.state import with_state
from tilewright.ir.index import Dim
from tilewright.lower import lower
from tilewright.runtime.options import Options
from tilewright.runtime.sizes import Sizes

OPEN_SIZE = 128


@dataclass(frozen=True)
class Case:
    """The sizes of a run: the positions that its state holds, and the open axes of its inputs after the first."""

    title: str
    held: int = 0
    length: int = OPEN_SIZE


@dataclass(frozen=True)
class Kernel:
    """A distinct kernel of a model, which a run launches `uses` times."""

    title: str
    nests: list[Nest]
    uses: int
    threads: int

    @property
    def work(self) -> float:
        return self.uses * sum(nest.work for nest in self.nests)

    @functools.cached_property
    def span(self) -> float:
        return self.uses * sum(nest.span(self.threads) for nest in self.nests)

    @property
    def idle(self) -> float:
        """How much sooner it would end if its work were shared evenly."""
        return self.span - self.work / self.threads


class Scheduled:
    """A model's kernels for one number of threads, lowered but not compiled."""

    def __init__(self, graph: Graph, target: str, threads: int) -> None:
        # As an export, it may be for another processor than this one.
        options = replace(Options.checked(target, threads), is_export=True)
        self._target = plugins.installed().resolve(options)[1]
        if "cpu" not in self._target.keys:
            raise tw.Error(f"target '{target}' is no CPU")
        scheduler = Scheduler(plugins.installed(), self._target, None)
        self._graph, groups = optimise(graph, self._target, scheduler)
        self._groups: dict[KernelSource, list[Group]] = {}
        for group in groups:
            if not group.is_view:
                self._groups.setdefault(scheduler.kernel_for(group, group.template)[0], []).append(group)
        self._lowered = {source: lower(source.tree, self._target)[0] for source in self._groups}

    def kernels(self, case: Case) -> Iterator[Kernel]:
        sizes = self._sizes(case)
        for source, groups in self._groups.items():
            size_of = functools.partial(lambda source, size: sizes[source.size(size)], source)
            nests = nests_of(self._lowered[source], size_of, self._target.vector_bytes)
            first = groups[0]
            shape = tables.TIMES.join(str(sizes[size]) for size in first.result.shape)
            title = f"{call_of(first.anchor or first.result).op} to {shape}, by {source.uses[0].owner.full_name}"
            yield Kernel(title, nests, len(groups), self._target.threads)

    def _sizes(self, case: Case) -> Sizes:
        signature = self._graph.signature()
        states = {state.name: state for state in signature.state if state.axis is not None}
        values: dict[Dim, int] = {state.length_dim: case.held for state in states.values()}
        for info in signature.inputs:
            for axis, dim in info.open_axes:
                room = case.held if info.name in states else 0
                values.setdefault(dim, room + case.length if axis else 1)
        return Sizes(signature, values, {})


def read(path: Path) -> tuple[Graph, list[Case]]:
    """A model's graph, and the runs to count."""
    if path.suffix != ".gguf":
        return _plain(as_graph(path, None)), [Case(path.stem)]
    from tilewright_llm.formats import gguf

    outline = gguf.outline(path)
    graph = _plain(as_graph(FileWithSettings(outline.file, outline.front_end, {}), None))
    name = f"{path.resolve().parent.name}/{path.stem}"
    cases = [Case(f"{name}, a prompt"), Case(f"{name}, a token", held=OPEN_SIZE, length=1)]
    return with_state(graph, Options("cpu", 1, state=tuple(outline.state.items()))), cases


def _plain(model: object) -> Graph:
    if not isinstance(model, Graph) or model.counts:
        raise tw.Error("its branches, loops or sizes depend on data, so only a run could count its work")
    return model


def count(graph: Graph, cases: Sequence[Case], target: str, threads: int) -> dict[Case, list[Kernel]]:
    scheduled = Scheduled(graph, target, threads)
    return {case: list(scheduled.kernels(case)) for case in cases}


def bound(alone: Sequence[Kernel], shared: Sequence[Kernel]) -> float:
    """The most by which the `shared` kernels can be faster than those for one thread."""
    return sum(kernel.work for kernel in alone) / max(sum(kernel.span for kernel in shared), 1)


def summary(alone: Sequence[Kernel], shared: Sequence[Kernel]) -> list[str]:
    """The share of the work that is serial, the work over that for one thread, and the number of parallel loops."""
    work = max(sum(kernel.work for kernel in shared), 1)
    nests = [nest for kernel in shared for nest in kernel.nests * kernel.uses]
    serial = sum(nest.work for nest in nests if not nest.is_parallel)
    growth = work / max(sum(kernel.work for kernel in alone), 1)
    return [f"{serial / work:.2%}", tables.speed(growth), str(sum(nest.is_parallel for nest in nests))]


def worst(kernels: Sequence[Kernel], most: int) -> Iterator[str]:
    """A line for each of the kernels that leave the threads idle longest, with the tasks and the time of its nests."""
    span = sum(kernel.span for kernel in kernels)
    for kernel in sorted(kernels, key=lambda kernel: -kernel.idle)[:most]:
        nests = (
            f"{f'{len(nest.tasks)} tasks' if nest.is_parallel else 'serial'} in {nest.span(kernel.threads):,.0f}"
            for nest in kernel.nests
        )
        yield f"{kernel.idle / span:6.1%} idle in {kernel.uses} of {kernel.title}: {', '.join(nests)} cycles"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", help="ONNX or GGUF files")
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 16, 32, 64])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--worst", type=int, default=3, metavar="N", help="list N kernels for each number of threads")
    tables.add_options(parser)
    args = parser.parse_args()
    counts = sorted(set(args.threads))
    table = tables.Table("Model", *(f"{threads} threads" for threads in counts), "Serial", "Work", "Parallel loops")
    for path in args.models:
        try:
            graph, cases = read(path)
            counted = {threads: count(graph, cases, args.target, threads) for threads in (1, *counts)}
        except tw.Error as problem:
            sys.exit(f"{path}: " + str(problem).removeprefix(f"{path}: "))
        for case in cases:
            alone = counted[1][case]
            bounds = [bound(alone, counted[threads][case]) for threads in counts]
            cells = (f"{each:.1f}{tables.TIMES}" for each in bounds)
            table.add(case.title, *cells, *summary(alone, counted[counts[-1]][case]))
            for threads in counts if args.worst else ():
                print(f"{case.title} on {threads} threads", *worst(counted[threads][case], args.worst), sep="\n")
    table.show()
    tables.record(table, args)


if __name__ == "__main__":
    main()
