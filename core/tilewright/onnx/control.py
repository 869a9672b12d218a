"""Converters for `If`, `Loop` and `Scan`. The Plan has no branches, so their graphs are written out in place."""

from collections.abc import Callable, Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.ir import expr
from tilewright.ir.compute import compute
from tilewright.ir.dtype import DType
from tilewright.ir.index import Site, Size, as_index, volume
from tilewright.ir.serial import Serial
from tilewright.ir.tensor import Compute, Counted, Tensor, constant, stages
from tilewright.onnx.limits import MOST_UNROLLED
from tilewright.onnx.node import Node, converts
from tilewright.onnx.protos import GraphProto
from tilewright.ops.definition import normalise_axes
from tilewright.runtime.undecided import MOST_VALUES, Undecided

_WAY_OUT = "if it follows from sizes, fix them with shapes= (or --shape)"


@converts("If")
def _if(node: Node) -> tuple[Tensor, ...]:
    branches = [node.attribute(name, GraphProto) for name in ("else_branch", "then_branch")]
    if len(branches[0].output) != len(branches[1].output):
        raise Error("its branches must have the same number of outputs")
    if (taken := _known(node, node[0], "condition", DType.BOOL)) is not None:
        return tuple(node.scope.subgraph(branches[taken], []))
    earlier = set(node.scope.shared.is_fixed)
    otherwise, then = (node.scope.subgraph(branch, []) for branch in branches)
    is_alike = all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in zip(then, otherwise, strict=True))
    if not is_alike or any(_may_fail(stage, earlier) for stage in stages([*then, *otherwise], earlier)):
        why = "one of them checks sizes or indices" if is_alike else "their outputs differ in shape or type"
        raise Error(f"its condition is known only at run time, and both branches cannot run, since {why}; {_WAY_OUT}")
    return tuple(ops.where(ops.reshape(node[0], []), a, b) for a, b in zip(then, otherwise, strict=True))


def _may_fail(stage: Compute, earlier: set[Tensor]) -> bool:
    """Whether it could fail a run that does not need it."""
    has_sites = any(isinstance(used, Site) for value in stage.values for used in value.uses)
    counts = any(isinstance(dim, Counted) and dim.count not in earlier for dim in stage.dims)
    return isinstance(stage, Serial) or bool(stage.checks) or has_sites or counts


@converts("Loop")
def _loop(node: Node) -> tuple[Tensor, ...]:
    body, carried = node.attribute("body", GraphProto), [node[n] for n in range(2, len(node.inputs))]
    if len(body.output) <= len(carried):
        raise Error(f"its body must give a condition and {len(carried)} carried values")

    def decided(tensor: Tensor, what: str, dtype: DType) -> int:
        if (value := _known(node, tensor, what, dtype)) is None:
            raise Error(f"its {what} is known only at run time, and a loop must be unrolled; {_WAY_OUT}")
        return value

    def arguments(turn: int) -> list[Tensor]:
        return [constant(turn, DType.INT64), constant(True), *carried]

    most = None if node.optional(0) is None else decided(node[0], "trip count", DType.INT64)
    going, rows = node.optional(1) or constant(True), list[list[Tensor]]()
    while most is None or len(rows) < most:
        if not decided(going, "condition", DType.BOOL):
            if node.optional(1) is None:
                raise Error("its body says to stop, which runtimes disagree on unless the loop has a condition input")
            break
        going, *results = _turn(node, body, arguments(len(rows)))
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    count = len(body.output) - len(carried) - 1
    return *carried, *_stacked(rows, [0] * count, lambda: _turn(node, body, arguments(0))[-count:])


@converts("Scan")
def _scan(node: Node) -> tuple[Tensor, ...]:
    if node.opset < 9:
        raise Error("its batched form of opset 8 is not supported; convert the model to opset 9 or later")
    body, inputs, scanned = (
        node.attribute("body", GraphProto),
        node.all_inputs(),
        node.attribute("num_scan_inputs", int),
    )
    if not 0 < scanned <= len(inputs) or (count := len(body.output) - len(inputs) + scanned) < 0:
        raise Error(f"it cannot scan {scanned} of {len(inputs)} inputs with a body of {len(body.output)} outputs")
    carried, sequences = inputs[:-scanned], inputs[-scanned:]

    def listed(name: str, length: int) -> list[int]:
        if len(values := node.attribute(f"scan_{name}", list[int], [0] * length)) != length:
            raise Error(f"its scan_{name} must have {length} entries, not {len(values)}")
        return values

    axes = [normalise_axes("scan", n, x.ndim)[0] for x, n in zip(sequences, listed("input_axes", scanned), strict=True)]
    length, *others = {x.shape[axis] for x, axis in zip(sequences, axes, strict=True)}
    if others or not isinstance(length, int):
        raise Error(f"it must be unrolled, so its inputs need one fixed length, not {[length, *others]}; {_WAY_OUT}")
    walks, rows = list(zip(sequences, axes, listed("input_directions", scanned), strict=True)), []
    for turn in range(length):
        items = [ops.take(x, constant(length - 1 - turn if backwards else turn), axis) for x, axis, backwards in walks]
        results = _turn(node, body, [*carried, *items])
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)

    def sample() -> list[Tensor]:
        items = [_zeros([*x.shape[:axis], *x.shape[axis + 1 :]], x.dtype) for x, axis, _ in walks]
        return _turn(node, body, [*carried, *items])[-count:]

    axes = listed("output_axes", count)
    outputs = zip(_stacked(rows, axes, sample), axes, listed("output_directions", count), strict=True)
    return *carried, *(ops.flip(x, axis) if backwards else x for x, axis, backwards in outputs)


def _known(node: Node, tensor: Tensor, what: str, dtype: DType) -> int | None:
    """Its one value, unless only a run can tell. The model is specialised on short inputs that decide it."""
    if volume(tensor.shape) != 1 or tensor.dtype is not dtype:
        raise Error(f"its {what} must be one {dtype}, not {tensor}")
    try:
        (value,) = sizes_in(tensor)
        return value if isinstance(value, int) else None
    except DependsOnData:
        leaves = {x for x in (tensor, *(x for stage in stages([tensor]) for x in stage.inputs)) if x.source is None}
    is_of_data = dtype is DType.BOOL and any(x.dtype.is_float for x in leaves)  # Each run would compile again.
    if leaves and not is_of_data and all(as_index(volume(x.shape)).hi <= MOST_VALUES for x in leaves):
        names = [name for name, x in node.scope.shared.inputs.items() if x in leaves]
        raise Undecided(
            f"the values of input '{names[0]}' decide its {what}, so only tw.compile can take the model, at its "
            f"first run; make that input a constant of the model",
            names,
        )
    return None


def _turn(node: Node, body: GraphProto, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Small constants are worked out at once, or each turn's condition would go back through all the turns before."""
    shared = node.scope.shared
    before, unrolled = len(shared.is_fixed), shared.unrolled
    results = node.scope.subgraph(body, inputs)
    shared.unrolled = max(shared.unrolled, unrolled + len(shared.is_fixed) - before) + 1
    if shared.unrolled > MOST_UNROLLED:
        raise Error(f"unrolled, the model's loops make over {MOST_UNROLLED:,} tensors; run the loop's body as a model")

    def is_small_constant(x: Tensor) -> bool:
        is_small = (
            shared.is_fixed.get(x) and isinstance(x.source, Compute) and as_index(volume(x.shape)).hi <= MOST_VALUES
        )
        return bool(is_small) and not any(stage.dims for stage in stages([x]))

    return [constant(evaluate([x])[0], name=x.name) if is_small_constant(x) else x for x in results]


def _stacked(rows: list[list[Tensor]], axes: list[int], sample: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Each column along a new axis. With no rows, a `sample` of one gives the shapes."""
    if axes and not rows:
        empty = [[_zeros(x.shape, x.dtype) for x in sample()]]
        return [ops.slice(x, [0], [0], axis=axis) for x, axis in zip(_stacked(empty, axes, sample), axes, strict=True)]
    return [ops.concat([ops.expand_dims(row[n], axis) for row in rows], axis) for n, axis in enumerate(axes)]


def _zeros(shape: Sequence[Size], dtype: DType) -> Tensor:
    return compute(shape, lambda *_: expr.const(0, dtype), name="zeros")
