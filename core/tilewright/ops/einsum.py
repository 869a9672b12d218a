"""Einstein's notation for sums of products, as matrix products so that those templates apply."""

import re
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir.compute import compute, require_equal
from tilewright.ir.index import volume
from tilewright.ir.tensor import Tensor
from tilewright.ops import reductions
from tilewright.ops.broadcast import broadcast_to
from tilewright.ops.definition import operator, require_same_dtype, require_tensors
from tilewright.ops.elementwise import converted, multiply
from tilewright.ops.linear import batch_matmul, matmul
from tilewright.ops.movement import reshape, transpose

_Labelled = tuple[Tensor, str]
"""A tensor, and a letter for each of its axes."""
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_DOTS = 0x100
"""The axes that an ellipsis stands for get the letters from this code on, counting from the right."""


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Sum products of the operands as NumPy's `einsum` does. They are multiplied from left to right."""
    require_tensors("einsum", **{f"operand {n}": x for n, x in enumerate(operands)})
    require_same_dtype("einsum", *operands)
    terms, wanted = _parse(equation, operands)
    result, *pending = (_diagonal(converted(x, x.dtype.widened), term) for x, term in zip(operands, terms, strict=True))
    while pending:
        other = pending.pop(0)
        later = wanted + "".join(labels for _, labels in pending)
        left, right = _summed(result, later + other[1]), _summed(other, later + result[1])
        if not pending and _gives_columns(left, right, wanted):
            left, right = right, left
        result = _product(left, right, later)
    return converted(_arranged(_summed(result, wanted), wanted), operands[0].dtype)


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand's axes and of the result's, with each ellipsis written out."""
    left, arrow, right = str(equation).replace(" ", "").partition("->")
    terms = left.split(",")
    misfit = f"einsum: '{equation}' does not fit {[list(x.shape) for x in operands]}"
    if len(terms) != len(operands) or not all(map(_TERM.fullmatch, [*terms, right])):
        raise Error(misfit)
    spare = [x.ndim - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)]
    dots = "".join(chr(_DOTS + n) for n in reversed(range(max(spare))))
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, spare, strict=True)]
    once = "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    wanted = (right if arrow else "..." + once).replace("...", dots)
    ranks_fit = all(len(term) == x.ndim for term, x in zip(terms, operands, strict=True))
    if not ranks_fit or len(set(wanted)) < len(wanted) or not set(wanted) <= set("".join(terms)):
        raise Error(misfit)
    return terms, wanted


def _diagonal(x: Tensor, labels: str) -> _Labelled:
    """Take the diagonal along any axes that share a letter."""
    distinct = "".join(dict.fromkeys(labels))
    return x if distinct == labels else _take_diagonal(x, [*map(distinct.index, labels)]), distinct


@operator("diagonal")
def _take_diagonal(x: Tensor, axes: Sequence[int]) -> Tensor:
    shape = [x.shape[axes.index(n)] for n in range(max(axes) + 1)]
    message = f"einsum: axes of {list(x.shape)} that share a letter must be of one size"
    checks = [require_equal(size, shape[n], message) for size, n in zip(x.shape, axes, strict=True)]
    return compute(shape, lambda *at: x[[at[n] for n in axes]], name="diagonal", checks=checks, in_bounds=True)


def _summed(operand: _Labelled, kept: str) -> _Labelled:
    """Sum over the axes whose letters are not in `kept`."""
    x, labels = operand
    gone = [n for n, label in enumerate(labels) if label not in kept]
    return reductions.sum(x, gone) if gone else x, "".join(label for label in labels if label in kept)


def _arranged(operand: _Labelled, order: str) -> Tensor:
    """Transpose an operand so that its letters are in this order."""
    return operand[0] if operand[1] == order else transpose(operand[0], [*map(operand[1].index, order)])


def _gives_columns(left: _Labelled, right: _Labelled, wanted: str) -> bool:
    """Whether a batched product must take `left` second, so that its rows need no transpose, as attention's scores."""
    is_batched = any(label in left[1] and label in right[1] for label in wanted)
    return is_batched and wanted[-1] not in right[1] and not right[0].is_constant


def _product(left: _Labelled, right: _Labelled, kept: str) -> _Labelled:
    """Multiply two operands, and sum over the letters that they share, except those in `kept`."""
    batch, inner = ("".join(c for c in left[1] if c in right[1] and (c in kept) == stays) for stays in (True, False))
    rows, columns = ("".join(c for c in a[1] if c not in b[1]) for a, b in ((left, right), (right, left)))
    a = _arranged(left, batch + rows + inner)
    b = _arranged(right, batch + columns + inner)
    lead = len(batch)
    heights, widths = a.shape[lead : lead + len(rows)], b.shape[lead : lead + len(columns)]
    if (depth := a.shape[a.ndim - len(inner) :]) != b.shape[b.ndim - len(inner) :]:
        a = broadcast_to(a, b.shape[b.ndim - len(inner) :])
        b = broadcast_to(b, depth := a.shape[a.ndim - len(inner) :])
    if not inner:
        a, b = reshape(a, [*a.shape, *[1] * len(columns)]), reshape(b, [*b.shape[:lead], *[1] * len(rows), *widths])
        return multiply(a, b), batch + rows + columns
    a = reshape(a, [*a.shape[:lead], volume(heights), volume(depth)])
    b = reshape(b, [*b.shape[:lead], volume(widths), volume(depth)])
    product = batch_matmul(a, b) if batch else matmul(a, b, transpose_b=True)
    return reshape(product, [*product.shape[:lead], *heights, *widths]), batch + rows + columns
