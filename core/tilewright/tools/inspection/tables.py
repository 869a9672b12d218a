"""A benchmark's figures as tables of text, which the terminal and the page both show."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.tools.inspection.compare import Entrant
from tilewright.tools.inspection.profile import Cost, Profile
from tilewright.tools.inspection.reports import brief, config_text

NOTES = (
    "Flops are the plain algorithm's, so a Winograd or an integer kernel shows an equivalent rate that may pass 100%.",
    "Bytes are each argument's, once. The peak is main memory's, so a kernel whose data is in a cache may pass 100%.",
)
_COSTS = ["ms", "time", "GFLOP/s", "of peak", "GB/s", "of peak"]


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: Sequence[str]
    """The headings of the columns that hold numbers."""


def kernels_table(profile: Profile) -> Table:
    if profile.peaks is None:
        rows = [[str(row.number), *_cells(row.cost, profile), *row.nodes] for row in profile.rows]
        return Table(["#", "ms", "time", "nodes"], rows, ["#", "ms", "time"])
    rows = [
        [
            str(row.number),
            *_cells(row.cost, profile),
            row.template,
            "x".join(map(str, row.shape)) or "scalar",
            brief(row.nodes),
            config_text(row.config),
        ]
        for row in profile.rows
    ]
    return Table(["#", *_COSTS, "template", "result", "nodes", "config"], rows, ["#", *_COSTS])


def templates_table(profile: Profile) -> Table:
    totals = [*profile.by_template(), ("all", len(profile.rows), profile.total)]
    rows = [[str(count), *_cells(cost, profile), name] for name, count, cost in totals]
    return Table(["kernels", *_COSTS, "template"], rows, ["kernels", *_COSTS])


def race_table(entrants: Sequence[Entrant]) -> Table:
    def cell(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    rows = [
        [
            f"{x.engine} {x.version}".strip(),
            cell(x.median_ms, "{:.3f}"),
            cell(x.our_speed, "{:.2f}x"),
            cell(x.error, "{:.1e}"),
            "" if x is entrants[0] else {"ok": "agree", "differs": "DIFFER"}.get(x.status, f"{x.status}: {x.detail}"),
        ]
        for x in entrants
    ]
    return Table(["engine", "median ms", "our speed", "error", "outputs"], rows, ["median ms", "our speed", "error"])


def _cells(cost: Cost, profile: Profile) -> list[str]:
    times = [f"{cost.ms:.3f}", f"{cost.ms / (profile.total.ms or 1):.1%}"]
    if profile.peaks is None:
        return times
    rates = zip((cost.gflop_s, cost.gb_s), profile.peaks, strict=True)
    return [*times, *(cell for rate, peak in rates for cell in (f"{rate:.1f}", f"{rate / peak:.0%}"))]
