"""How far results are from each other, and which kernel is the first to stray from `reference`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.compiler.cached import opened
from tilewright.compiler.pipeline import compile_graph
from tilewright.compiler.report import Report
from tilewright.evaluate import evaluate
from tilewright.graph.divide import Divided
from tilewright.graph.fuse import Group
from tilewright.graph.graph import Graph, stages_of
from tilewright.ir.tensor import Array, Tensor
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options
from tilewright.tools.inspection import reports

_TIGHT = 1e-4
_LOOSE = 1e-2
INT8_TOLERANCE = 0.1
"""How far `precision="int8"` may take a whole model's outputs from those in float32 before that counts as a fault."""


def distance(got: Array, want: Array) -> float:
    """The relative L2 error. It is infinite unless the shapes agree, and so does each NaN and infinity."""
    if got.shape != want.shape:
        return math.inf
    gaps = _gaps(got, want)
    want = want.astype(float)
    scale = root_mean_square(np.where(np.isfinite(want), want, 0))
    return root_mean_square(gaps) / scale if scale else root_mean_square(gaps) * math.sqrt(gaps.size)


def root_mean_square(values: Array) -> float:
    """The root mean square of float64 values, even those whose squares would overflow or underflow."""
    largest = float(max(values.max(initial=0), -values.min(initial=0)))
    if not 0 < largest < math.inf:
        return largest
    return largest * (float(np.linalg.norm(values / largest)) / math.sqrt(values.size))


def is_wrong(got: Array, want: Array, error: float, allowed: float) -> bool:
    """Whether a result is wrong. `error` is its distance, which is too coarse for integers that must be equal."""
    return error > allowed if allowed else not np.array_equal(got, want, equal_nan=True)


def _gaps(got: Array, want: Array) -> Array:
    got, want = got.astype(float), want.astype(float)
    with np.errstate(all="ignore"):
        gaps = np.asarray(abs(got - want))
    gaps[np.isnan(gaps)] = np.inf
    gaps[(got == want) | (np.isnan(got) & np.isnan(want))] = 0
    return gaps


def usual_tolerance(model: Model, precision: str) -> float:
    has_16_bit_floats = any(info.dtype.is_float and info.dtype.bytes == 2 for info in (*model.inputs, *model.outputs))
    return _LOOSE if has_16_bit_floats or precision == "float16" else _TIGHT


@dataclass(frozen=True)
class _Verification:
    kernels: Mapping[int, float]
    """For each kernel that ran, by number: its distance from `reference`, given the very inputs that it had."""
    outputs: Mapping[str, float]
    """Each output's distance from `reference`, which ran the model as it was before any pass."""
    fault: str | None


def verify(
    graph: Graph | Divided, report: Report, model: Model, feeds: Mapping[str, Array], tolerance: float
) -> _Verification:
    """Check each kernel against `reference`. `model` must be the report's, compiled to keep its kernels' results."""
    model.reseed(0)
    results = model.run(feeds)
    parts = reports.observed(report, results)
    errors: dict[int, float] = {}
    faults = []
    for kernel in report.kernels:
        if (part := parts[kernel.part]) is None:
            continue
        known, sizes = part
        group = kernel.group
        wanted_results = evaluate(group.results, {x: known[x] for x in known if x not in group.results}, sizes.values)
        pairs = [(known[result], right) for result, right in zip(group.results, wanted_results, strict=True)]
        allowed = allowed_error(group, tolerance)
        got, want = _worst(pairs, allowed)
        error = errors[kernel.number] = distance(got, want)
        if is_wrong(got, want, error, allowed):
            at = np.unravel_index(np.argmax(_gaps(got, want)), got.shape)
            faults.append(
                f"kernel {kernel.number} is the first to differ from reference, by {error:.1e} where "
                f"{allowed:g} is allowed: element {[*map(int, at)]} is {got[at]!s} and should be "
                f"{want[at]!s}. It computes {', '.join(reports.nodes_of(kernel))} by {reports.templates_of(kernel)}; "
                f"see it with --kernel {kernel.number} --tree"
            )
    plain = Options("reference", 1)
    reference = opened(compile_graph(graph, plain), plain)
    reference.reseed(0)
    wanted = reference.run(feeds)
    outputs = {name: distance(results[name], want) for name, want in wanted.items()}
    is_rounded = quantises([*graph.nodes, *(node for kernel in report.kernels for node in kernel.group.nodes)])
    faults += [
        f"every kernel matches reference, but output '{name}' differs by {error:.1e} where {tolerance:g} is allowed. "
        f"Either rounding adds up in this model (raise --tolerance), or a pass has changed the graph's meaning"
        for name, error in outputs.items()
        if error > tolerance and not is_rounded
    ]
    return _Verification(errors, outputs, faults[0] if faults else None)


def _worst(pairs: Sequence[tuple[Array, Array]], allowed: float) -> tuple[Array, Array]:
    """Return the result that is furthest from its right value, with that value. Wrong results come first."""

    def badness(pair: tuple[Array, Array]) -> tuple[bool, float]:
        got, want = pair
        error = distance(got, want)
        return is_wrong(got, want, error, allowed), error

    return max(pairs, key=badness)


def allowed_error(group: Group, tolerance: float) -> float:
    if not any(x.dtype.is_float for x in (*group.inputs, *group.nodes)):
        return 0
    return max(tolerance, _LOOSE) if quantises(group.nodes) else tolerance


def quantises(nodes: Sequence[Tensor]) -> bool:
    """Whether floats become short integers. A value near a tie then goes either way, and later layers spread that."""
    for stage in (stage for node in nodes for stage in stages_of(node)):  # It may be a step inside an attention.
        is_short = any(x.dtype.is_integer and x.dtype.bytes <= 2 for x in stage.tensors)
        if is_short and any(x.dtype.is_float for x in stage.inputs):
            return True
    return False
