"""Has the kernel that makes a 16-bit activation store it as float32, when a product is going to read it.

    y = dense(x, w) + x  ->  wide = cast(x, float32);  y = dense(wide, cast(w, float32)) + cast(wide, float16)

A CPU multiplies in float32, so the product would otherwise begin with a pass that converts all of its data. The first
cast joins the epilogue that rounds x, so no value changes. The weights are still stored in 16 bits.
"""

from tilewright import ops
from tilewright.dispatch.rewrites import Const, Match, Op, Value, rewrite
from tilewright.graph.graph import call_of, is_constant, is_node, made_by
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor

_PRODUCTS = ["dense", *(f"{kind}conv{rank}d" for kind in ("", "group_", "depthwise_") for rank in (1, 2, 3))]


@rewrite("widen_activation", Op(_PRODUCTS, Value("x"), Const()), target="cpu")
def widen_activation(match: Match) -> dict[Tensor, Tensor] | None:
    x = match["x"]
    if x.dtype.widened is x.dtype or not is_node(x) or _is_padded(x) or not _is_product_of(match.result, x):
        return None
    readers = [reader for reader in match.readers(x) if reader is not None]
    wide = ops.cast(x, DType.FLOAT32)
    call_of(wide).label = call_of(x).label
    replacements = {}
    for reader in readers:
        call = call_of(reader)
        if _is_product_of(reader, x):
            replacements[reader] = call.apply([wide, ops.cast(call.inputs[1], DType.FLOAT32)])
        elif call.elementwise and reader is not wide and call.op != "cast":  # So that x need not be stored as well.
            replacements[reader] = call.apply([ops.cast(wide, x.dtype) if each is x else each for each in call.inputs])
    return replacements


def _is_product_of(node: Tensor, x: Tensor) -> bool:
    """Whether a node multiplies `x` by constant weights of the same type, and sums in float32."""
    call = made_by(node, *_PRODUCTS)
    if call is None or node.dtype is not DType.FLOAT32:
        return False
    data, weights = call.inputs
    return data is x and is_constant(weights) and weights.dtype is x.dtype


def _is_padded(x: Tensor) -> bool:
    """Whether it comes from a pad, which a cast would keep from being folded into the convolution."""
    moved = made_by(x, "transpose")
    return made_by(x if moved is None else moved.inputs[0], "pad") is not None
