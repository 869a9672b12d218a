"""A trial: build one candidate for a kernel, check it against `reference`, and time it against the default."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright import ops
from tilewright.compiler.kernels import build
from tilewright.compiler.linking import link_program
from tilewright.compiler.program import Program
from tilewright.compiler.scheduling import Scheduler
from tilewright.dispatch import plugins
from tilewright.dispatch.knobs import Candidate
from tilewright.errors import Error, LimitError
from tilewright.evaluate import evaluate
from tilewright.graph.fuse import Group
from tilewright.graph.graph import call_of, make_signature, stages_of
from tilewright.ir.index import Dim, as_index
from tilewright.ir.rewrite import SizeRewriter
from tilewright.ir.tensor import Array, Tensor, placeholder
from tilewright.lower import lowering_for
from tilewright.runtime import memory
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options
from tilewright.runtime.sizes import Known
from tilewright.tools.inspection.accuracy import allowed_error, distance, is_wrong, usual_tolerance
from tilewright.tools.inspection.timing import iterations, seconds_for
from tilewright.tools.sandbox import Wrong
from tilewright.tools.tuning.workers import Settings

_FIRST_TIMING_S = 0.05
_CONFIRM_S = 0.15
_HOPELESS = 1.3
"""Timing stops early for a candidate that takes this many times as long as the default."""
_MOST_EVICTED = 32 << 20
_LABEL = "the kernel on trial"


class Sample(NamedTuple):
    arrays: Sequence[Array]
    sizes: Mapping[Dim, int]


class _Timing(NamedTuple):
    ratio: float
    """The candidate's time divided by the default's, as the geometric mean over the sets of sizes."""
    is_confirmed: bool
    """Whether it passed the bar, was then right on other data and sizes too, and was timed afresh and for longer."""


@dataclass
class Specimen:
    """A fused kernel that has been cut out of its model, with the inputs that it had there."""

    group: Group
    template: str | None
    inputs: Sequence[Tensor]
    copies: Sequence[Tensor]
    """Copies of those inputs that the model stores in float16 or in a texture."""
    is_result_copied: bool
    in_float16: set[Tensor]
    samples: Sequence[Sample]
    settings: Settings
    thread_limit: int | None
    """The limit on a block's threads that the model was compiled for, as its `Report` gives it."""
    footprint: int
    """The bytes that the model goes through between two uses of the kernel's weights."""

    @functools.cached_property
    def bench(self) -> _Bench:
        return _Bench(self)


def run_trial(specimen: Specimen, candidate: Candidate, bar: float) -> _Timing:
    """Check and time a candidate.

    If its ratio to the default is under `bar`, check it harder and time it for longer.
    """
    bench = specimen.bench
    model = bench.build(candidate)
    for case in bench.cases:
        bench.check(model, case)
    if (ratio := bench.race(model, _FIRST_TIMING_S)) >= bar:
        return _Timing(ratio, False)
    for case in bench.harder_cases:
        bench.check(model, case)
    return _Timing(bench.race(model, _CONFIRM_S), True)


class _Case(NamedTuple):
    feeds: dict[str, Array]
    sizes: Known
    want: Array


class _Bench:
    """What a worker keeps for one kernel: its default build, its test cases, and the way to time a candidate."""

    def __init__(self, specimen: Specimen) -> None:
        self._specimen = specimen
        self._options = Options.checked(**specimen.settings)
        self._backend, target = plugins.installed().resolve(self._options)
        if specimen.thread_limit is not None:
            limit = LimitError("the model was compiled for fewer threads", threads=specimen.thread_limit)
            target = lowering_for(target).target_within(limit) or target
        self._target = target
        self._default = self.build(None)
        self._allowed = allowed_error(specimen.group, usual_tolerance(self._default, self._options.precision))
        self.cases = [*map(self._case, specimen.samples)]
        is_plain_cpu = target.host_threads > 0 and not self._options.is_stand_in and bool(target.triple)
        is_cold = is_plain_cpu and specimen.footprint > target.threads * target.cache_bytes[1]
        self._evict = _evictor(self._options, min(specimen.footprint, _MOST_EVICTED)) if is_cold else None

    def build(self, candidate: Candidate | None) -> Model:
        specimen = self._specimen
        registry = plugins.installed()
        group = self._specimen.group
        scheduler = Scheduler(registry, self._target, None)
        inputs = specimen.inputs
        result = ops.copy(group.result) if specimen.is_result_copied else group.result
        checks = [check for node in group.nodes for stage in stages_of(node) for check in stage.checks]
        # A run is told each open size, since the kernel's inputs may hold only multiples of it.
        dims = tuple(specimen.samples[0].sizes)
        signature = make_signature({x.name: x for x in inputs}, {"y": result}, checks, [], inherited=dims)
        program = Program(signature, inputs)

        def copy(node: Tensor, stored: Tensor) -> None:
            kernel, arguments = scheduler.kernel_for(Group([node]), None)
            operands = frozenset(kernel.parameters if stored in specimen.in_float16 else ())
            program.launch(replace(kernel, operands=operands), arguments, [node], "a copy")

        for node in specimen.copies:
            copy(node, node)
        candidates = registry.candidates(call_of(group.anchor).op, self._target) if group.anchor else []
        template = next((each for each in candidates if each.full_name == specimen.template), None)
        program.launch(*scheduler.kernel_for(group, template, candidate), [group.result], _LABEL)
        if specimen.is_result_copied:
            copy(result, group.result)
        program.claim(result, 0)
        return link_program(program, self._backend, self._target).open(self._options.device)

    def check(self, model: Model, case: _Case) -> None:
        got = np.full(case.want.shape, 77).astype(case.want.dtype)  # So that no right value is there by chance.
        model.execute(case.feeds, {"y": got}, known=case.sizes)
        error = distance(got, case.want)
        if is_wrong(got, case.want, error, self._allowed):
            raise Wrong(f"it differs from reference by {error:.1e}, where {self._allowed:g} is allowed")

    @functools.cached_property
    def harder_cases(self) -> list[_Case]:
        """Cases with random data, since a model's own may be mostly zeros, and with other sizes.

        A case is kept only if it suits the operators, which shows in that the default gets it right.
        """
        rng = np.random.default_rng(0)
        (first, *_) = self._specimen.samples
        changes: list[Callable[[int], int]] = [lambda n: n, lambda n: 1, lambda n: n // 3 + 2, lambda n: n + 1]
        cases = []
        for sizes in dict.fromkeys(tuple(map(change, first.sizes.values())) for change in changes):
            values = dict(zip(first.sizes, sizes, strict=True))
            known = SizeRewriter(values)
            shapes = [[known.index(as_index(size)).const for size in x.shape] for x in self._specimen.inputs]
            with contextlib.suppress(Error, ValueError, IndexError):
                arrays = [_random_like(array, shape, rng) for array, shape in zip(first.arrays, shapes, strict=True)]
                self._default.execute(self._feeds(arrays), None, known=tuple(values.items()))
                self.check(self._default, case := self._case(Sample(arrays, values)))
                cases.append(case)
        return cases

    def race(self, model: Model, seconds: float) -> float:
        return statistics.geometric_mean(self._ratio(model, case, seconds / len(self.cases)) for case in self.cases)

    def _ratio(self, model: Model, case: _Case, seconds: float) -> float:
        """A build's time divided by the default's. It is the median over pairs of runs, which cancels any drift."""
        out = {"y": np.empty_like(case.want)}

        def timed(this: Model, other: Model) -> float:
            # In a model, a kernel finds its data in the cache, and its weights gone. The other one brings the data.
            if self._evict:
                self._evict()
            (other if self._evict else this).execute(case.feeds, out, known=case.sizes)
            if this.has_clock:
                _, times = this.execute(case.feeds, out, is_timed=True, known=case.sizes)
                return sum(time.seconds for time in times if time.label == _LABEL) or 1e-9
            return seconds_for(functools.partial(this.execute, known=case.sizes), case.feeds, out)

        ratios = []
        for _ in iterations(seconds):
            ratios.append(timed(model, self._default) / timed(self._default, model))
            if len(ratios) >= 3 and min(ratios) >= _HOPELESS:
                break
        return statistics.median(ratios)

    def _feeds(self, arrays: Sequence[Array]) -> dict[str, Array]:
        return {x.name: array for x, array in zip(self._specimen.inputs, arrays, strict=True)}

    def _case(self, sample: Sample) -> _Case:
        given = dict(zip(self._specimen.inputs, sample.arrays, strict=True))
        (want,) = evaluate([self._specimen.group.result], given, sample.sizes)
        return _Case(self._feeds(sample.arrays), tuple(sample.sizes.items()), np.array(want, order="C"))


def _random_like(array: Array, shape: Sequence[int], rng: np.random.Generator) -> Array:
    """Random data of an array's dtype. Wide integers may be indices and single numbers scales, so those are kept."""
    if array.size == 1 or (array.dtype.kind in "iu" and array.dtype.itemsize > 1):
        return np.resize(array, shape)
    if array.dtype.kind in "iub":
        return rng.integers(0, 2 if array.dtype == bool else 256, shape).astype(array.dtype)
    return np.asarray(rng.standard_normal(shape)).astype(array.dtype)


@functools.cache
def _evictor(options: Options, size: int) -> Callable[[], object]:
    """A function that empties the caches, by having every thread read its share of so many bytes."""
    rows = size // 4096
    data = memory.allocate(rows * 4096, "emptying the caches").view(np.float32).reshape(rows, -1)
    data[:] = 1
    x = placeholder(data.shape)
    read = build([x], ops.sum(x, 1), options.target, threads=options.threads, device=options.device)
    return lambda: read(data)
