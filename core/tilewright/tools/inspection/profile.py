"""Where a model's time goes: a row for each fused kernel, with its rates against the machine's peaks."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.compiler.report import FusedKernel, Report
from tilewright.dispatch.knobs import Config
from tilewright.ir.index import Size
from tilewright.ir.tensor import Array
from tilewright.runtime.model import KernelTime, Model
from tilewright.tools.inspection import reports, work
from tilewright.tools.inspection.peaks import PeakMeter, Peaks
from tilewright.tools.inspection.timing import iterations

_MOST_RUNS = 1000


@dataclass(frozen=True)
class Cost:
    """Some work, and the time that it took."""

    ms: float
    flops: int = 0
    bytes: int = 0

    @staticmethod
    def total(costs: Iterable["Cost"]) -> "Cost":
        costs = list(costs)
        return Cost(sum(c.ms for c in costs), sum(c.flops for c in costs), sum(c.bytes for c in costs))

    @property
    def gflop_s(self) -> float:
        return self.flops / self.ms / 1e6 if self.ms else 0

    @property
    def gb_s(self) -> float:
        return self.bytes / self.ms / 1e6 if self.ms else 0

    def to_json(self, peaks: Peaks | None) -> dict[str, Any]:
        if peaks is None:
            return {"ms": self.ms}
        shares = {
            "share_of_peak_flops": self.gflop_s / peaks.gflop_s,
            "share_of_peak_bandwidth": self.gb_s / peaks.gb_s,
        }
        return {**vars(self), "gflop_s": self.gflop_s, "gb_s": self.gb_s, **shares}


@dataclass(frozen=True)
class _Row:
    number: int
    nodes: Sequence[str]
    cost: Cost
    template: str = ""
    config: Config = field(default_factory=dict)
    shape: Sequence[Size] = ()
    """The shape of its result, in the layout that it is stored in."""

    @property
    def family(self) -> str:
        """Its template, without the rules that finish the kernel."""
        return self.template.partition(" + ")[0]


@dataclass(frozen=True)
class Profile:
    rows: Sequence[_Row]
    runs: int
    peaks: Peaks | None
    """The machine's peaks. They are None for an export, which has no record of its kernels' work."""

    @property
    def total(self) -> Cost:
        return Cost.total(row.cost for row in self.rows)

    def by_template(self) -> list[tuple[str, int, Cost]]:
        """Each template, how many kernels it has and what they cost, the slowest first."""
        costs: dict[str, list[Cost]] = {}
        for row in self.rows:
            costs.setdefault(row.family, []).append(row.cost)
        return sorted(((name, len(own), Cost.total(own)) for name, own in costs.items()), key=lambda x: -x[2].ms)

    def to_json(self) -> dict[str, Any]:
        kernels = [
            {key: value for key, value in vars(row).items() if key != "cost"} | row.cost.to_json(self.peaks)
            for row in self.rows
        ]
        return {"profiled_runs": self.runs, "peaks": self.peaks and self.peaks._asdict(), "kernels": kernels}


def profile_model(
    model: Model, feeds: Mapping[str, Array], seconds: float, report: Report | None, meter: PeakMeter | None
) -> Profile:
    """Each time is a median, over as many runs as fit in `seconds`. The peaks are tried both before and after."""
    if meter is not None:
        meter.measure()
    runs = [model.profile(feeds) for _ in iterations(seconds, most=_MOST_RUNS)]
    if report is None:
        launches = enumerate(zip(*runs, strict=True))
        rows = [_Row(n, [x[0].label], Cost(statistics.median(1e3 * y.seconds for y in x))) for n, x in launches]
        return Profile(rows, len(runs), None)
    part_sizes = reports.sizes_by_part(report, feeds)
    rows = []
    for kernel, *times in zip(report.kernels, *(_each(report.kernels, run) for run in runs), strict=True):
        cost = Cost(1e3 * statistics.median(times))
        shape: list[Size] = list(kernel.group.result.shape)
        if (sizes := part_sizes[kernel.part]) is not None:
            shape = [sizes[size] for size in shape]
            if cost.ms or len(part_sizes) == 1:  # Otherwise it is in a branch that was not taken.
                cost = Cost(cost.ms, work.count_flops(kernel, sizes), work.count_bytes(kernel, sizes))
        template = reports.templates_of(kernel)
        config = reports.config_of(kernel)
        rows.append(_Row(kernel.number, reports.nodes_of(kernel), cost, template, config, shape))
    return Profile(rows, len(runs), meter.measure() if meter else None)


def _each(kernels: Sequence[FusedKernel], run: Sequence[KernelTime]) -> Iterator[float]:
    """Yield the seconds of each kernel's launches together. A run has no time for a launch that it skipped."""
    left = list(reversed(run))
    for kernel in kernels:
        launches = [(kernel.group.label, launch.name) for launch in kernel.launches]
        yield sum(left.pop().seconds for launch in launches if left and (left[-1].label, left[-1].kernel) == launch)
