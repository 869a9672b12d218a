"""Proves that one size is at most another, and with that simplifies their minimum and maximum.

    min(n, n // 2)             ->  n // 2
    max(max(n - 1, 0) - 1, 0)  ->  max(n - 2, 0)

Each proof looks into only a few atoms, so its cost does not grow with the model.
"""

from tilewright.ir.index import Binary, Index, binary_of, maximum, minimum

_PROOF_DEPTH = 4
"""How many minima, maxima and quotients one proof may look into."""


def is_nonnegative(x: Index, depth: int = _PROOF_DEPTH) -> bool:
    """Whether `x >= 0` can be proven. The newest minimum, maximum or quotient is replaced by what bounds it."""
    if x.lo >= 0:
        return True
    if x.hi < 0 or depth == 0:
        return False
    for atom, coef in reversed(x.terms):
        inner = binary_of(atom)
        if inner is None:
            continue
        rest = x - atom.index * coef
        if inner.op in ("min", "max"):
            cases = (is_nonnegative(rest + operand * coef, depth - 1) for operand in (inner.a, inner.b))
            is_largest_case = (inner.op == "max") == (coef > 0)
            return any(cases) if is_largest_case else all(cases)
        if inner.op == "div" and not inner.b.terms:
            # `divisor * (a // divisor)` lies from `a - slack` to `a`, and `x >= 0` if `divisor * x >= -slack`.
            divisor = inner.b.const
            slack = divisor - 1
            worst = inner.a - slack if coef > 0 else inner.a
            return is_nonnegative(rest * divisor + worst * coef + slack, depth - 1)
    return False


def simpler_extreme(op: str, a: Index, b: Index) -> Index | None:
    """The minimum or the maximum of two sizes, if one of them, or a part of one, can never be the result."""

    def loses(size: Index, to: Index) -> bool:
        return is_nonnegative(size - to if op == "min" else to - size)

    extreme = minimum if op == "min" else maximum
    for this, other in ((a, b), (b, a)):
        if (cases := _cases(op, this)) is not None:
            for dropped, kept in (cases, cases[::-1]):
                if loses(dropped, other):
                    return extreme(kept, other)
    if loses(a, b):
        return b
    return a if loses(b, a) else None


def _cases(op: str, x: Index) -> tuple[Index, Index] | None:
    """Two sizes whose `op` is x, as `n - min(n, 1)` is the maximum of 0 and `n - 1`."""
    extremes = [(atom, coef) for atom, coef in x.terms if isinstance(atom, Binary) and atom.op in ("min", "max")]
    if len(extremes) != 1:
        return None
    atom, coef = extremes[0]
    if (atom.op == op) != (coef > 0):
        return None
    rest = x - atom.index * coef
    return rest + atom.a * coef, rest + atom.b * coef
