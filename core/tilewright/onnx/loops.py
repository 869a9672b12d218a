"""Converters for `Loop` and `Scan`. `repeating.py` decides whether to unroll them."""

from collections.abc import Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.node import Node, converts
from tilewright.onnx.protos import GraphProto
from tilewright.onnx.repeating import Results, agreed_count, as_tensors, repeated, run_body
from tilewright.onnx.segments import zeros
from tilewright.onnx.subgraphs import known_value, one_value
from tilewright.onnx.values import Value
from tilewright.ops.definition import normalise_axis
from tilewright.ops.elementwise import converted


@converts("Loop")
def _loop(node: Node) -> tuple[Value, ...]:
    graph = node.attribute("body", GraphProto)
    initial = [node.operand(n) for n in range(2, len(node.operands))]
    if len(graph.output) <= len(initial):
        raise Error(f"its body must give a condition and {len(initial)} carried values")
    passed = _passed_on(node, graph, len(initial))

    def body(number: Tensor, changing: Sequence[Value]) -> Results:
        condition, *results = run_body(
            node, graph, number, [number, constant(True), *_merged(initial, passed, changing)]
        )
        again, *rows = as_tensors([condition, *results[len(initial) :]], "its body's condition and scan outputs")
        again = one_value(again, "body's condition", DType.BOOL)
        return Results(None if known_value(again) else again, _others(results[: len(initial)], passed), rows)

    count = node.optional(0) and one_value(node[0], "trip count", DType.INT64)
    condition = node.optional(1) and one_value(node[1], "condition", DType.BOOL)
    has_rows = len(graph.output) > 1 + len(initial)
    carried, stacks = repeated(node, graph, count, condition, _others(initial, passed), body, has_rows=has_rows)
    return *_merged(initial, passed, carried), *stacks


@converts("Scan")
def _scan(node: Node) -> tuple[Tensor, ...]:
    graph = node.attribute("body", GraphProto)
    is_batched = node.opset < 9
    inputs = [node[n] for n in range(1 if is_batched else 0, len(node.operands))]
    scanned = node.attribute("num_scan_inputs", int)
    if not 0 < scanned <= len(inputs) or len(graph.output) < len(inputs) - scanned:
        raise Error(f"it cannot scan {scanned} of {len(inputs)} inputs with a body of {len(graph.output)} outputs")
    initial, walked = inputs[:-scanned], inputs[-scanned:]
    if is_batched:
        return _batched_scan(node, graph, initial, walked)
    given_axes = _one_each(node, "scan_input_axes", scanned)
    axes = [normalise_axis("scan", axis, x.ndim) for x, axis in zip(walked, given_axes, strict=True)]
    directions = _one_each(node, "scan_input_directions", scanned)
    lengths = [x.shape[axis] for x, axis in zip(walked, axes, strict=True)]
    count = agreed_count(node, lengths, "the inputs that it scans")
    walks = [*zip(walked, axes, directions, strict=True)]
    results, stacks = _walk(node, graph, count, initial, walks, may_unroll=len(set(lengths)) == 1)
    output_axes = _one_each(node, "scan_output_axes", len(stacks))
    output_directions = _one_each(node, "scan_output_directions", len(stacks))
    for x, axis, backwards in zip(stacks, output_axes, output_directions, strict=True):
        order = [*range(1, x.ndim)]
        order.insert(normalise_axis("scan", axis, x.ndim), 0)
        results.append(ops.transpose(ops.flip(x, 0) if backwards else x, order))
    return tuple(results)


def _batched_scan(node: Node, graph: GraphProto, initial: list[Tensor], walked: list[Tensor]) -> tuple[Tensor, ...]:
    """The form of opset 8. Each item of a batch is scanned for its own length, and its rows are padded with zeros."""
    directions = _one_each(node, "directions", len(walked))
    given_lengths = node.optional(0)
    batched = [*filter(None, [given_lengths]), *initial, *walked]
    if any(x.ndim < 1 for x in batched) or any(x.ndim < 2 for x in walked):
        raise Error("each input must start with a batch axis, and one that it scans must have a second axis")
    batch_sizes = [x.shape[0] for x in batched]
    lengths = [x.shape[1] for x in walked]
    longest = agreed_count(node, lengths, "the inputs that it scans")

    def scan_item(number: Tensor, _: Sequence[Value]) -> Results:
        count = longest
        if given_lengths is not None:
            count = one_value(converted(_item(given_lengths, 0, number), DType.INT64), "length", DType.INT64)
        walks = [(_item(x, 0, number), 0, backwards) for x, backwards in zip(walked, directions, strict=True)]
        with node.scope.shared.draws.within(number):
            states = [_item(x, 0, number) for x in initial]
            states, stacks = _walk(node, graph, count, states, walks, may_unroll=len(set(lengths)) == 1)
        padded = [ops.pad(x, [(0, lengths[0] - x.shape[0]), *[(0, 0)] * (x.ndim - 1)]) for x in stacks]
        return Results(None, [], [*states, *padded])

    count = agreed_count(node, batch_sizes, "the batches of its inputs")
    return tuple(repeated(node, graph, count, None, [], scan_item, may_unroll=len(set(batch_sizes)) == 1)[1])


def _walk(
    node: Node,
    graph: GraphProto,
    count: Tensor,
    initial: Sequence[Tensor],
    walks: Sequence[tuple[Tensor, int, int]],
    may_unroll: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """Scan the first `count` items of each input, along its axis and in its direction. Give the states and stacks."""

    def body(number: Tensor, states: Sequence[Value]) -> Results:
        back = ops.subtract(ops.subtract(count, 1), number)
        items = [_item(x, axis, back if backwards else number) for x, axis, backwards in walks]
        results = as_tensors(run_body(node, graph, number, [*states, *items]), "the outputs of its body")
        return Results(None, results[: len(initial)], results[len(initial) :])

    states, stacks = repeated(node, graph, count, None, initial, body, may_unroll=may_unroll)
    return as_tensors(states, "its states"), stacks


def _one_each(node: Node, name: str, count: int) -> list[int]:
    """Read an attribute that has an entry for each of so many tensors, which is 0 by default."""
    if len(values := node.attribute(name, list[int], [0] * count)) != count:
        raise Error(f"its {name} must have {count} entries, not {len(values)}")
    return values


def _item(x: Tensor, axis: int, position: Tensor) -> Tensor:
    """An axis that is empty has no iterations, but the body is still read for its shapes."""
    return ops.take(x, position, axis) if x.shape[axis] != 0 else zeros(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)


def _passed_on(node: Node, graph: GraphProto, count: int) -> set[int]:
    """The carried values that a body gives back untouched. TensorFlow carries even its weights that way."""
    origins: dict[str, str] = {}
    for _, proto in node.scope.shared.orders.of(graph):
        if proto.op_type == "Identity" and not proto.domain and proto.input and proto.output:
            origins[proto.output[0]] = origins.get(proto.input[0], proto.input[0])
    pairs = zip(graph.input[2:], graph.output[1:][:count], strict=False)
    return {n for n, (taken, given) in enumerate(pairs) if origins.get(given.name, given.name) == taken.name}


def _others(values: Sequence[Value], passed: set[int]) -> list[Value]:
    return [x for n, x in enumerate(values) if n not in passed]


def _merged(initial: Sequence[Value], passed: set[int], others: Sequence[Value]) -> list[Value]:
    rest = iter(others)
    return [x if n in passed else next(rest) for n, x in enumerate(initial)]
