"""Gathers two matrix products around a softmax into one `flex_attention`, where a template wants that.

    softmax(edits(q @ k)) -> edits -> @ v

The edits are whatever the model does to one element at a time, so a scale, masks, a bias and a softcap need no
patterns of their own. Cheap steps that prepare an operand join too: a scale on the queries, or the inversion of a mask.
Attention on 16-bit floats works in float32 throughout, so that its scores cannot overflow.
"""

import math
from collections.abc import Container, Sequence

from tilewright import ops
from tilewright.dispatch.rewrites import Chain, Match, Op, Value, keeps_elements, rewrite
from tilewright.graph.fold import number_in, value_of
from tilewright.graph.graph import call_of, is_node, made_by, stages_of
from tilewright.graph.matching import number_of, operands_of
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.index import volume
from tilewright.ir.operator import Role
from tilewright.ir.tensor import Tensor, postorder
from tilewright.ops.attention import flex_attention
from tilewright.ops.composite import record
from tilewright.ops.elementwise import converted

_PRODUCTS = ("batch_matmul", "dense")
_CHEAP = ("add", "subtract", "multiply", "divide", "cast", "where", "logical_not", "equal", "less", "greater")
_STEPPED = ("floor", "ceil", "round", "equal", "less", "less_equal", "greater", "greater_equal")
_MOST_PREPARING_STEPS = 6
_ORDINARY_DIVISORS = (1e-9, 1e9)


def _keeps_matrices(node: Tensor, operand: Tensor) -> bool:
    """Whether each element of `node` comes from the same one of `operand`. A reshape may regroup the batch's axes."""
    if call_of(node).role is Role.RESHAPES:
        return node.ndim >= 2 and node.shape[-2:] == operand.shape[-2:]
    return keeps_elements(node, operand) and _is_one_expression(node) and call_of(node).op != "bitcast"


def _is_one_expression(node: Tensor) -> bool:
    stages = stages_of(node)
    return len(stages) == 1 and stages[0].reducer is None and len(call_of(node).outputs) == 1


_SCORES = Chain(Op(_PRODUCTS, Value("q"), Value("k"), name="scores"), "score_edits", _keeps_matrices)
_WEIGHTS = Chain(Op("softmax", _SCORES, name="softmax"), "weight_edits", _keeps_matrices)


@rewrite("gather_attention", Op(_PRODUCTS, _WEIGHTS, Value("v")))
def gather_attention(match: Match) -> Tensor | None:
    blend, softmax = call_of(match.result), match["softmax"]
    score_nodes = [match["scores"], *match["score_edits"]]
    weight_nodes = [softmax, *match["weight_edits"]]
    read_after_softmax = {x for node in (*match["weight_edits"], match.result) for x in call_of(node).inputs}
    if call_of(softmax).attrs["axis"] not in (-1, softmax.ndim - 1) or blend.attrs.get("transpose_a"):
        return None
    if match["v"] in weight_nodes or not read_after_softmax.isdisjoint(score_nodes):
        return None

    nodes = [*score_nodes, *weight_nodes, match.result]
    edits = [*match["score_edits"], *match["weight_edits"]]
    operands = [match["q"], match["k"], match["v"]]
    others = [x for node in edits for x in call_of(node).inputs if x not in nodes]
    result = _in_one_precision(nodes, is_widened=match["q"].dtype.widened is not match["q"].dtype)
    if result is None or result.dtype is not match.result.dtype:
        return None

    prepared = {node for x in (*operands, *others) for node in _preparation(x, match)}

    def is_inside(x: Tensor) -> bool:
        is_new = not match.readers(x)
        return is_new or x in prepared

    reached = postorder([result], lambda x: call_of(x).inputs if is_inside(x) else ())
    q, k, v = (_source_of(x, prepared) for x in operands)
    leaves = [x for x in reached if not is_inside(x) and x not in (q, k, v)]
    literals = {x: (expr.const(value_of(x).item(), x.dtype), x.shape) for x in leaves if _is_literal(x, match)}
    further = [x for x in leaves if x not in literals]
    gathered = flex_attention(q, k, v, further, record(result, [q, k, v, *further], literals))
    call_of(gathered).label = match.label
    return gathered if match.template_for(gathered) else None


def _is_literal(x: Tensor, match: Match) -> bool:
    """Whether to write a number into the kernel. Quantised layers each have their own scales, yet share a kernel."""
    is_scale = any(reader and made_by(reader, "quantise", "dequantise") for reader in match.readers(x))
    return number_in(x) is not None and not is_scale


def _in_one_precision(nodes: Sequence[Tensor], *, is_widened: bool) -> Tensor | None:
    """The same nodes, with both products as `batch_matmul`. None if they and the softmax differ in dtype."""
    new: dict[Tensor, Tensor] = {}

    def operand(x: Tensor) -> Tensor:
        x = new.get(x, x)
        return converted(x, x.dtype.widened) if is_widened else x

    dtypes: set[DType] = set()
    may_invert = not any(map(_is_stepped, nodes))
    for node in nodes:
        call = call_of(node)
        inputs = [*map(operand, call.inputs)]
        if call.op == "dense":
            new[node] = ops.batch_matmul(*inputs, out_dtype=node.dtype)
        elif call.op == "cast" and is_widened:
            new[node] = converted(inputs[0], node.dtype.widened)
        elif call.op == "divide" and may_invert and (factor := _reciprocal_of_divisor(node)):
            new[node] = ops.multiply(inputs[0], factor)
        else:
            new[node] = call.apply(inputs)
        if call.op in (*_PRODUCTS, "softmax"):
            dtypes.update(x.dtype for x in (*inputs, new[node]))
    return new[nodes[-1]] if dtypes in ({DType.FLOAT32}, {DType.FLOAT64}) else None


def _is_stepped(node: Tensor) -> bool:
    """Whether the last bit of an operand can move the result by a whole step. A quotient before it must be exact."""
    op = call_of(node).op
    return op in _STEPPED or (op == "cast" and not node.dtype.is_float)


def _reciprocal_of_divisor(quotient: Tensor) -> float | None:
    """Dividing every score would take about as long as its exponential, so an ordinary number is inverted once."""
    dividend, divisor = operands_of(call_of(quotient))
    number = number_of(divisor)
    if number is None or not quotient.dtype.is_float or getattr(dividend, "shape", None) != quotient.shape:
        return None
    least, most = _ORDINARY_DIVISORS
    return 1 / number if least < math.fabs(number) < most else None


def _preparation(operand: Tensor, match: Match) -> list[Tensor]:
    """The cheap steps that make an operand, and that nothing else needs. Moves before them are left to fusion."""
    steps: list[Tensor] = []
    x = operand
    while len(steps) < _MOST_PREPARING_STEPS and is_node(x) and len(match.readers(x)) == 1:
        source = _large_input(x)
        if source is None or not (_is_move(x) or _is_cheap(x, source)):
            break
        steps.append(x)
        x = source
    while steps and _is_move(steps[-1]):
        steps.pop()
    return steps


def _source_of(operand: Tensor, prepared: Container[Tensor]) -> Tensor:
    """What an operand is before its preparation."""
    while operand in prepared and (source := _large_input(operand)):
        operand = source
    return operand


def _large_input(node: Tensor) -> Tensor | None:
    """A node's input of more than one element, if it has exactly one."""
    large = [x for x in dict.fromkeys(call_of(node).inputs) if volume(x.shape) != 1]
    return large[0] if len(large) == 1 else None


def _is_move(node: Tensor) -> bool:
    return call_of(node).role in (Role.RESHAPES, Role.TRANSPOSES)


def _is_cheap(node: Tensor, operand: Tensor) -> bool:
    """A cast to fewer bits is better done by the producer, which then stores less."""
    narrows = operand.dtype.is_float and node.dtype.is_float and node.dtype.bytes < operand.dtype.bytes
    return call_of(node).op in _CHEAP and not narrows
