"""Attention: two matrix products around a softmax."""

import functools
from collections.abc import Mapping, Sequence

from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Call, Compute, Tensor, postorder
from tilewright.ops.composite import Operation, replay
from tilewright.ops.definition import operator, require_same_dtype
from tilewright.ops.elementwise import add, converted, multiply, not_equal, where
from tilewright.ops.linear import BatchProduct, batch_matmul
from tilewright.ops.normalisation import softmax


@operator(composite=True, exact=["mask"])
def attention(
    q: Tensor,
    k_transposed: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    zero_nans: bool = False,
) -> Tensor:
    """`softmax(q @ k_transposed * scale + mask) @ v`, for the shapes (..., I, D), (..., D, J) and (..., J, E).

    The mask broadcasts. With `zero_nans`, weights that are NaN count as 0. Those of a row that is all masked out are.
    16-bit floats are worked on in float32.
    """
    require_same_dtype("attention", q, k_transposed, v, *([] if mask is None else [mask]))
    wide = q.dtype.widened
    scores = multiply(batch_matmul(q, k_transposed, transpose_b=False, out_dtype=wide), scale)
    weights = softmax(scores if mask is None else add(scores, converted(mask, wide)))
    if zero_nans:
        weights = where(not_equal(weights, weights), 0, weights)
    return converted(batch_matmul(weights, converted(v, wide), transpose_b=False), q.dtype)


@operator(composite=True, exact=["others"])
def flex_attention(q: Tensor, k: Tensor, v: Tensor, others: Sequence[Tensor], steps: Sequence[Operation]) -> Tensor:
    """Attention as a model spells it. `steps` are a `batch_matmul`, a `softmax` and another `batch_matmul`.

    Before and between those there may be steps that work on one element at a time: scales, masks, a bias, a softcap.
    `others` are the further operands of these. The graph's rewrite for attention makes this operator.
    """
    return replay(steps, [q, k, v, *others])


class Attention:
    """The parts of one `attention` or `flex_attention`, an element at a time. Templates build their computes on this.

    The `first` product gives `products`, which are edited into `scores`. Their softmax is `probabilities`, and those
    are edited into the `weights` with which the `second` product blends the values.
    """

    def __init__(self, call: Call, inputs: Sequence[Tensor]) -> None:
        (self.result,) = call.definition.results(inputs)
        made = postorder([self.result], lambda x: () if x in inputs or x.call is None else x.call.inputs)
        self._inner = [x for x in made if x not in inputs]
        calls = [x.call for x in self._inner if x.call is not None]
        first, second = (inner for inner in calls if inner.op == "batch_matmul")
        (soften,) = (inner for inner in calls if inner.op == "softmax")
        self.first = BatchProduct(first.inputs, first.attrs)
        self.second = BatchProduct(second.inputs, second.attrs)
        self.operands = (*first.inputs, second.inputs[1])
        """The queries, the keys and the values, as the products read them."""
        (self.products,) = first.outputs
        (self.scores,) = soften.inputs
        (self.probabilities,) = soften.outputs
        self.weights = second.inputs[0]

    def query(self, batch: Sequence[Index], row: Index, k: Index) -> Expr:
        return self._inlined(self.first.left(batch, row, k))

    def key(self, batch: Sequence[Index], k: Index, column: Index) -> Expr:
        return self._inlined(self.first.right(batch, k, column))

    def value(self, batch: Sequence[Index], key: Index, column: Index) -> Expr:
        return self._inlined(self.second.right(batch, key, column))

    def score(self, product: Expr, at: Sequence[Index]) -> Expr:
        """What the softmax is given at a position in `scores`, if the first product has this value there."""
        return self._inlined(expr.load(self.scores, at), {self.products: product})

    def weight(self, probability: Expr, at: Sequence[Index]) -> Expr:
        """What blends the values at a position in `weights`, if the softmax has this value there."""
        return self._inlined(expr.load(self.weights, at), {self.probabilities: probability})

    def _inlined(self, value: Expr, given: Mapping[Tensor, Expr] = {}) -> Expr:
        """The value, written over the operator's inputs alone. Each step rounds as it would if it were stored."""

        def element(node: Tensor, at: tuple[Index, ...]) -> Expr:
            if node in given:
                return given[node]
            stage = node.source
            assert isinstance(stage, Compute)
            own = Rewriter(dict(zip(stage.axes, at, strict=True))).expr(stage.values[0])
            return expr.rounded(rewriter.expr(own))

        rewriter = Rewriter(loads={x: functools.partial(element, x) for x in self._inner})
        return rewriter.expr(value)
