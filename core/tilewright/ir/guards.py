"""Guards: the conditions on indices that loop trees and flat kernels carry, such as the test for a loop's tail.

A guard is kept as the index `a - b`, and it holds where that is negative. In this form a guard is substituted,
simplified and bounded as any other index is. The functions here say what is meant, so that no caller needs the sign.
"""

from typing import TypeAlias

from tilewright.ir.index import Index, IndexLike, as_index

Guard: TypeAlias = Index


def less_than(a: IndexLike, b: IndexLike) -> Guard:
    """The guard `a < b`."""
    return as_index(a) - b


def at_least(a: IndexLike, b: IndexLike) -> Guard:
    """The guard `a >= b`."""
    return negated(less_than(a, b))


def negated(guard: Guard) -> Guard:
    """The guard that holds exactly where this one fails."""
    return -guard - 1


def always_holds(guard: Guard) -> bool:
    """Whether the bounds of its variables show that the guard holds for all their values."""
    return guard.hi < 0


def never_holds(guard: Guard) -> bool:
    """Whether the bounds of its variables show that the guard fails for all their values."""
    return guard.lo >= 0
