"""The roofline plot, as SVG: each kernel's rate against its arithmetic per byte, under the machine's two limits."""

import math
from html import escape

from tilewright.tools.inspection.peaks import Peaks
from tilewright.tools.inspection.profile import Profile
from tilewright.tools.inspection.reports import brief

_WIDTH = 960
_HEIGHT = 460
_LEFT = 64
_RIGHT = 680
_TOP = 16
_BOTTOM = 410
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c6d31", "#7b68ee")
_OTHERS = "#888888"
_NAMED = 5
"""How many of the slowest kernels have their number beside them."""


def colours(profile: Profile) -> dict[str, str]:
    """A colour for each template, with the slowest first."""
    return {name: (*_COLOURS, _OTHERS)[min(n, len(_COLOURS))] for n, (name, *_) in enumerate(profile.by_template())}


class _LogAxis:
    """A logarithmic axis that spans some values, between two positions on the page."""

    def __init__(self, values: list[float], start: int, end: int) -> None:
        self.low = min(values) / 2
        self.high = max(values) * 2
        self._start = start
        self._end = end
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        steps = (1, 2, 5) if len(powers) < 6 else (1,)
        self.ticks = [tick for p in powers for step in steps if self.low <= (tick := step * 10.0**p) <= self.high]

    def __call__(self, value: float) -> float:
        part = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self._start + part * (self._end - self._start), 1)


def roofline(profile: Profile, peaks: Peaks) -> str:
    """A point's area is its time, and it links to its row. A kernel with no arithmetic has no point."""
    rows = sorted((row for row in profile.rows if row.cost.gflop_s and row.cost.bytes), key=lambda row: -row.cost.ms)
    ridge = peaks.gflop_s / peaks.gb_s
    colour = colours(profile)
    x = _LogAxis([ridge / 4, ridge * 4, *(row.cost.flops / row.cost.bytes for row in rows)], _LEFT, _RIGHT)
    y = _LogAxis([peaks.gflop_s, 2 * x.low * peaks.gb_s, *(row.cost.gflop_s for row in rows)], _BOTTOM, _TOP)

    parts = [_line(x(tick), _TOP, x(tick), _BOTTOM) + _text(x(tick), _BOTTOM + 16, f"{tick:g}") for tick in x.ticks]
    parts += [_line(_LEFT, y(t), _RIGHT, y(t)) + _text(_LEFT - 6, y(t) + 4, f"{t:g}", "end") for t in y.ticks]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, "flops per byte"))
    parts.append(_text(14, (_TOP + _BOTTOM) / 2, "GFLOP/s", angle=-90))

    x0 = x(x.low)
    y0 = y(x.low * peaks.gb_s)
    x1 = x(ridge)
    y1 = y(peaks.gflop_s)
    parts.append(f'<path d="M{x0} {y0}L{x1} {y1}H{_RIGHT}" fill="none" stroke="currentColor" stroke-width="1.5"/>')
    parts.append(_text(_RIGHT - 4, y1 - 8, f"{peaks.gflop_s:.1f} GFLOP/s", "end"))
    slope = math.degrees(math.atan2(y1 - y0, x1 - x0))
    parts.append(_text((x0 + x1) / 2 - 6, (y0 + y1) / 2 - 8, f"{peaks.gb_s:.1f} GB/s", angle=slope))

    numbers: dict[tuple[float, float], int] = {}
    for n, row in enumerate(rows):
        cost = row.cost
        at = (x(cost.flops / cost.bytes), y(cost.gflop_s))
        radius = 2.5 + 10 * math.sqrt(cost.ms / rows[0].cost.ms)
        tip = f"{row.number}: {brief(row.nodes)}\n{row.template}\n{cost.ms:.3f} ms, {cost.gflop_s:.1f} GFLOP/s"
        parts.append(
            f'<a href="#k{row.number}"><circle cx="{at[0]}" cy="{at[1]}" r="{radius:.1f}" fill-opacity="0.55" '
            f'fill="{colour[row.family]}" stroke="{colour[row.family]}"><title>{escape(tip)}</title></circle></a>'
        )
        if n < _NAMED and all(math.dist(at, other) > 20 for other in numbers):
            numbers[at] = row.number
    parts += [_text(at[0], at[1] + 26, f"#{number}") for at, number in numbers.items()]

    legend = {"others" if paint == _OTHERS else name: paint for name, paint in colour.items()}
    for n, (name, paint) in enumerate(legend.items()):
        top = _TOP + 12 + 22 * n
        parts.append(f'<circle cx="{_RIGHT + 24}" cy="{top}" r="6" fill="{paint}"/>')
        parts.append(_text(_RIGHT + 36, top + 4, name, "start"))
    style = 'font-family="sans-serif" font-size="12" fill="currentColor"'
    return "\n".join([f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" aria-label="Roofline" {style}>', *parts, "</svg>"])


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1} {y1}L{x2} {y2}" stroke="currentColor" stroke-opacity="0.12"/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", angle: float = 0) -> str:
    rotation = f' transform="rotate({angle:.1f} {x:.1f} {y:.1f})"' if angle else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{rotation}>{escape(text)}</text>'
