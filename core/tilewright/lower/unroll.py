"""Writes unrolled loops out.

    for j in unrolled(3): y[j] = x[j] if j < 2    ->    y[0] = x[0]; y[1] = x[1]

It runs late, so that every other pass sees one copy of each store.
"""

import functools
from collections.abc import Callable

from tilewright.errors import Error
from tilewright.ir.index import Var, as_index
from tilewright.ir.kernel import Body, For, If, Leaf, Statement, rewrite, with_bodies
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tree import LoopKind

_MAX_STATEMENTS = 20_000


def unroll(body: Body) -> Body:
    """Replace each unrolled loop by a copy of its body for each iteration."""
    if (count := _unrolled_size(body)) > _MAX_STATEMENTS:
        raise Error(f"unrolling would make {count} statements, and the limit is {_MAX_STATEMENTS}; unroll fewer loops")
    # A reduction's versions and its epilogue unroll the same loops, so they share what each substitution has done.
    return _unroll(body, functools.cache(lambda var, value: Rewriter({var: as_index(value)})))


def _unroll(body: Body, setting: Callable[[Var, int], Rewriter]) -> Body:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, For) and statement.kind is LoopKind.UNROLLED:
            for value in range(statement.extent.const):
                result += _unroll(rewrite(statement.body, setting(statement.var, value)), setting)
        elif isinstance(statement, Leaf):
            result.append(statement)
        else:
            result.append(with_bodies(statement, functools.partial(_unroll, setting=setting)))
    return tuple(result)


def _unrolled_size(body: Body) -> int:
    """The number of leaf statements that the body will have once it is unrolled."""
    total = 0
    for statement in body:
        if isinstance(statement, Leaf):
            total += 1
        elif isinstance(statement, For) and statement.kind is LoopKind.UNROLLED:
            total += statement.extent.const * _unrolled_size(statement.body)
        else:
            total += _unrolled_size(statement.body + (statement.otherwise if isinstance(statement, If) else ()))
    return total
