"""A dense layer with so few rows that its time goes to reading the weights."""

from tilewright.backends.gpu.templates.rules import reduce_by_threads, reduction_knobs
from tilewright.dispatch.knobs import Config, Knobs
from tilewright.dispatch.template import Template, Workload
from tilewright.ir.index import volume
from tilewright.schedule import Schedule


class Vector(Template, op="dense", target="gpu", name="vector"):
    """Neighbouring threads read along a row of the weights, and then add up their parts."""

    def estimate(self, work: Workload) -> float:
        return _cost_by_rows(work)

    def knobs(self, work: Workload) -> Knobs:
        x, w = work.inputs
        return reduction_knobs(volume(x.shape[:-1]) * w.shape[0], w.shape[1], True, work.target)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        reduce_by_threads(s, s.block(work.stages.result), True, work.target, config)


def _cost_by_rows(work: Workload) -> float:
    """The cost of reading the weights once for each row. A tiled product takes as long as about 3.5 such reads."""
    rows = volume(work.inputs[0].shape[:-1])
    return rows / 3.5 if isinstance(rows, int) else 10


def estimate_for_any_rows(work: Workload) -> float:
    """The estimate of a product whose tile shrinks to a single row, so that it pads no dense layer of few rows."""
    return min(_cost_by_rows(work), 1.0) if work.op == "dense" else 1.0
