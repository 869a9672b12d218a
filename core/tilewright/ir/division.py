"""Converts between the indices of an element and its row-major offset, and cancels the divisions that this leaves.

(p // 7)*7 + p % 7  ->  p
"""

from collections.abc import Sequence

from tilewright.ir.index import ONE, ZERO, Atom, Binary, Index, IndexLike, Var, as_index, factors_of, linear, monomial


def recombine(x: Index) -> Index:
    """Rejoin each remainder with its quotient, wherever both are there in proportion."""
    for atom, coef in x.terms:
        if isinstance(atom, Var):
            continue
        for factor in factors_of(atom):
            if isinstance(factor, Binary) and factor.op == "mod":
                # Try this term alone, and then all that have this remainder, since (n - 1)*(n + 1) has no term in n.
                alike = [term for term in x.terms if factor in factors_of(term[0])]
                for terms in ([(atom, coef)], alike)[: len(alike)]:
                    scale = sum((_without(factor, *term) for term in terms), ZERO)
                    joined = x + scale * (factor.a - factor.a // factor.b * factor.b - factor.index)
                    removed = sum(_division_count(each.index) for each, _ in terms)
                    if _division_count(joined) < _division_count(x) - removed + _division_count(scale * factor.a):
                        return recombine(joined)
    return x


def ravel(indices: Sequence[IndexLike], shape: Sequence[IndexLike]) -> Index:
    """The row-major offset of an element."""
    terms: list[tuple[Atom, int]] = []
    const = 0
    stride: IndexLike = 1
    for index, size in zip(reversed(indices), reversed(shape), strict=True):
        part = as_index(index)
        if isinstance(stride, int):  # The product need not be made as an index of its own.
            terms += [(atom, coef * stride) for atom, coef in part.terms]
            const += part.const * stride
        else:
            part *= stride
            terms += part.terms
            const += part.const
        stride = stride * size
    return recombine(linear(terms, const))


def unravel(offset: Index, shape: Sequence[IndexLike]) -> tuple[Index, ...]:
    """The indices of the element at a row-major offset."""
    if not shape:
        return ()
    leading = next((axis for axis, size in enumerate(shape) if as_index(size) is not ONE), len(shape) - 1)
    indices = []
    for size in map(as_index, reversed(shape[leading + 1 :])):
        size = ONE if size is ZERO else size  # An empty tensor has no element to find.
        indices.append(offset % size)
        offset //= size
    return (*[ZERO] * leading, offset, *reversed(indices))


def _division_count(x: Index) -> int:
    count = 0
    for atom, _ in x.terms:
        for factor in factors_of(atom):
            if isinstance(factor, Binary) and factor.op in ("div", "mod"):
                count += 1 + _division_count(factor.a)
    return count


def _without(factor: Atom, atom: Atom, coef: int) -> Index:
    """The term `coef * atom`, divided by one of its factors."""
    others = list(factors_of(atom))
    others.remove(factor)
    return monomial(others, coef)
