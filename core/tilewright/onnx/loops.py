"""Converters for `Loop` and `Scan`. Short loops are written out in place."""

import contextlib
import math
from collections.abc import Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.graph.control import Iteration, LoopBody, Malformed, Repetition
from tilewright.graph.graph import call_of
from tilewright.ir import expr
from tilewright.ir.compute import compute, require_equal
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_index, as_size, maximum, volume
from tilewright.ir.tensor import Compute, Tensor, constant, stages
from tilewright.onnx.limits import MOST_UNROLLED
from tilewright.onnx.node import Node, converts
from tilewright.onnx.protos import GraphProto
from tilewright.onnx.subgraphs import apart, known_value, one_value, specialise_on
from tilewright.ops.definition import normalise_axes
from tilewright.ops.sized import sizes
from tilewright.runtime.undecided import MOST_VALUES, Undecided

_SHORT_ITERATIONS = 32
_SHORT_TENSORS = 1000
_GROWING_ITERATIONS = 4
"""Iterations of different shapes cannot share their kernels."""


@converts("Loop")
def _loop(node: Node) -> tuple[Tensor, ...]:
    graph = node.attribute("body", GraphProto)
    initial = [node[n] for n in range(2, len(node.inputs))]
    if len(graph.output) <= len(initial):
        raise Error(f"its body must give a condition and {len(initial)} carried values")
    passed = _passed_on(node, graph, 2, 1, len(initial))

    def body(number: Tensor, changing: Sequence[Tensor]) -> Iteration:
        with node.scope.shared.draws.within(number):
            again, *results = node.scope.subgraph(graph, [number, constant(True), *_merged(initial, passed, changing)])
        again = one_value(again, "body's condition", DType.BOOL)
        return Iteration(
            None if known_value(again) else again, _others(results[: len(initial)], passed), results[len(initial) :]
        )

    count = node.optional(0) and one_value(node[0], "trip count", DType.INT64)
    condition = node.optional(1) and one_value(node[1], "condition", DType.BOOL)
    carried, stacks = _repeated(node, count, condition, _others(initial, passed), body)
    return *_merged(initial, passed, carried), *stacks


@converts("Scan")
def _scan(node: Node) -> tuple[Tensor, ...]:
    if node.opset < 9:
        raise Error("its batched form of opset 8 is not supported; convert the model to opset 9 or later")
    graph = node.attribute("body", GraphProto)
    inputs = node.all_inputs()
    scanned = node.attribute("num_scan_inputs", int)
    if not 0 < scanned <= len(inputs) or len(graph.output) < len(inputs) - scanned:
        raise Error(f"it cannot scan {scanned} of {len(inputs)} inputs with a body of {len(graph.output)} outputs")
    initial, sequences = inputs[:-scanned], inputs[-scanned:]

    def listed(name: str, length: int) -> list[int]:
        if len(values := node.attribute(f"scan_{name}", list[int], [0] * length)) != length:
            raise Error(f"its scan_{name} must have {length} entries, not {len(values)}")
        return values

    axes = [normalise_axes("scan", n, x.ndim)[0] for x, n in zip(sequences, listed("input_axes", scanned), strict=True)]
    length, *others = dict.fromkeys(x.shape[axis] for x, axis in zip(sequences, axes, strict=True))
    message = f"the inputs that it scans must have one length, not {[length, *others]}"
    checks = [require_equal(length, other, message) for other in others]
    count = compute([], lambda: expr.as_expr(length, DType.INT64), name="length", checks=checks)
    call_of(count).label = node.label
    walks = list(zip(sequences, axes, listed("input_directions", scanned), strict=True))

    def body(number: Tensor, carried: Sequence[Tensor]) -> Iteration:
        back = ops.subtract(ops.reshape(sizes([length - 1]), []), number)
        items = [_item(x, axis, back if backwards else number) for x, axis, backwards in walks]
        with node.scope.shared.draws.within(number):
            results = node.scope.subgraph(graph, [*carried, *items])
        return Iteration(None, results[: len(initial)], results[len(initial) :])

    carried, stacks = _repeated(node, count, None, initial, body, may_unroll=not others)
    for x, axis, backwards in zip(
        stacks, listed("output_axes", len(stacks)), listed("output_directions", len(stacks)), strict=True
    ):
        order = [*range(1, x.ndim)]
        order.insert(normalise_axes("scan", axis, x.ndim)[0], 0)
        carried.append(ops.transpose(ops.flip(x, 0) if backwards else x, order))
    return tuple(carried)


def _item(x: Tensor, axis: int, position: Tensor) -> Tensor:
    """An axis that is empty has no iterations, but the body is still read for its shapes."""
    return ops.take(x, position, axis) if x.shape[axis] != 0 else _zeros(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)


def _passed_on(node: Node, graph: GraphProto, first_input: int, first_output: int, count: int) -> set[int]:
    """The carried values that a body gives back untouched. TensorFlow carries even its weights that way."""
    origins: dict[str, str] = {}
    for _, proto in node.scope.shared.orders.of(graph):
        if proto.op_type == "Identity" and not proto.domain and proto.input and proto.output:
            origins[proto.output[0]] = origins.get(proto.input[0], proto.input[0])
    pairs = zip(graph.input[first_input:], graph.output[first_output:][:count], strict=False)
    return {n for n, (taken, given) in enumerate(pairs) if origins.get(given.name, given.name) == taken.name}


def _others(tensors: Sequence[Tensor], passed: set[int]) -> list[Tensor]:
    return [x for n, x in enumerate(tensors) if n not in passed]


def _merged(initial: Sequence[Tensor], passed: set[int], others: Sequence[Tensor]) -> list[Tensor]:
    rest = iter(others)
    return [x if n in passed else next(rest) for n, x in enumerate(initial)]


def _repeated(
    node: Node,
    count: Tensor | None,
    condition: Tensor | None,
    initial: Sequence[Tensor],
    body: LoopBody,
    may_unroll: bool = True,
) -> tuple[list[Tensor], list[Tensor]]:
    """The carried tensors and the stacked rows. A body whose ranks differ between iterations must be unrolled too."""
    is_strict = count is not None and condition is None

    def unrolled(is_forced: bool) -> tuple[list[Tensor], list[Tensor]] | None:
        def decided(x: Tensor, what: str) -> int | None:
            if (value := known_value(x)) is None and is_forced:
                specialise_on(node, x, what)
            return value

        shared = node.scope.shared
        most = math.inf if count is None else decided(count, "trip count")
        if not may_unroll or most is None or (_SHORT_ITERATIONS < most < math.inf and not is_forced):
            return None
        last = Iteration(condition, initial, [])
        rows = list[Sequence[Tensor]]()
        start = len(shared.is_fixed)
        controls = shared.controls
        while len(rows) < most and (going := last.again is None or decided(last.again, "condition")):
            grows = any(a.shape != b.shape for a, b in zip(initial, last.carried, strict=True))
            made = len(shared.is_fixed) - start + len(rows)
            is_long = made > _SHORT_TENSORS or len(rows) >= (_GROWING_ITERATIONS if grows else _SHORT_ITERATIONS)
            if made > MOST_UNROLLED or (not is_forced and (is_long or shared.controls > controls)):
                return None
            last = body(constant(len(rows), DType.INT64), last.carried)
            last = last._replace(carried=[_worked_out(node, x) for x in last.carried])
            rows.append(last.rows)
        if len(rows) < most and (going is None or is_strict):
            return None
        if not rows:
            return [*initial], [_zeros([0, *x.shape], x.dtype) for x in body(constant(0, DType.INT64), initial).rows]
        return [*last.carried], [ops.concat([ops.expand_dims(x, 0) for x in xs]) for xs in zip(*rows, strict=True)]

    def body_apart(number: Tensor, carried: Sequence[Tensor]) -> Iteration:
        with apart(node):
            return body(number, carried)

    node.scope.admit([*filter(None, (count, condition))], node.label)
    outer = {*node.scope.shared.is_fixed}
    length = None
    with contextlib.suppress(Error):
        if results := unrolled(is_forced=False):
            return results
    with contextlib.suppress(DependsOnData):
        length = None if count is None else as_size(maximum(sizes_in(count)[0], 0))
    start = None if condition is None or known_value(condition) else condition
    try:
        outputs = Repetition(node.label, outer, is_strict).define(count, length, start, initial, body_apart)
    except (Undecided, Malformed):
        raise
    except Error:
        if results := unrolled(is_forced=True):
            return results
        raise
    return outputs[: len(initial)], outputs[len(initial) :]


def _worked_out(node: Node, x: Tensor) -> Tensor:
    """A small constant is evaluated at once, or each condition would go back through all earlier iterations."""
    is_small = isinstance(x.source, Compute) and as_index(volume(x.shape)).hi <= MOST_VALUES
    if is_small and node.scope.shared.is_fixed.get(x) and not any(stage.dims for stage in stages([x])):
        return constant(evaluate([x])[0], name=x.name)
    return x


def _zeros(shape: Sequence[Size], dtype: DType) -> Tensor:
    return compute(shape, lambda *_: expr.const(0, dtype), name="zeros")
