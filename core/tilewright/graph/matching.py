"""Finds the places where a pattern fits a graph.

Matching goes backwards from a node, and tries every alternative: both orders of commutative operands, each choice of a
`OneOf`, and each length of a `Chain`.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.dispatch.rewrites import Chain, Const, Number, OneOf, Op, Pattern, Value
from tilewright.graph.fold import number_in
from tilewright.graph.graph import call_of, is_constant, is_node
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index
from tilewright.ir.tensor import Call, Tensor, postorder

Operand = Tensor | float | Index | Expr
Readers = Mapping[Tensor, Sequence[Tensor | None]]

_LONGEST_CHAIN = 24
"""A chain is followed through no more nodes than one kernel would take."""


@dataclass(frozen=True)
class Found:
    """What the parts of a pattern have matched so far."""

    named: Mapping[str, Any] = field(default_factory=dict)
    private: tuple[Tensor, ...] = ()
    """The matched nodes that nothing else may read. They vanish with the rewrite."""
    shared: tuple[Tensor, ...] = ()

    def naming(self, name: str | None, value: object) -> Iterator[Found]:
        """Yields nothing if the name already stands for something else."""
        if name is None:
            yield self
        elif name not in self.named:
            yield replace(self, named={**self.named, name: value})
        elif self.named[name] == value:
            yield self


def find(pattern: Pattern, node: Tensor, readers: Readers) -> Iterator[Found]:
    """Each way in which `pattern` describes `node`."""
    for found in _match(pattern, node, Found()):
        inside = {*found.private, *found.shared}
        if all(inside.issuperset(readers[x]) for x in found.private if x is not node):
            yield found


def root_ops(pattern: Pattern) -> set[str] | None:
    """The operators that a match can end in; None if it could be any."""
    if isinstance(pattern, OneOf):
        choices = [root_ops(choice) for choice in pattern.choices]
        return None if None in choices else {op for choice in choices for op in choice or ()}
    return set(pattern.ops) if isinstance(pattern, Op) and pattern.ops is not None else None


def operands_of(call: Call) -> list[Operand]:
    """A call's inputs. An elementwise operator may have numbers and open sizes among them, which are its attributes."""
    if not call.elementwise:
        return list(call.inputs)
    arguments = call.definition.arguments(call.inputs)
    in_order = (arguments[name] for name in call.definition.operator.positional)
    return [value for value in in_order if isinstance(value, Tensor | int | float | Index | Expr)]


def number_of(operand: Operand) -> float | None:
    """The value of a Python number, or of a constant that has one element."""
    if isinstance(operand, Tensor):
        return number_in(operand)
    return operand if isinstance(operand, int | float) else None


def _match(pattern: Pattern, operand: Operand, found: Found) -> Iterator[Found]:
    if isinstance(pattern, Value):
        yield from found.naming(pattern.name, operand)
    elif isinstance(pattern, Number):
        number = number_of(operand)
        if number is not None:
            yield from found.naming(pattern.name, number)
    elif isinstance(pattern, OneOf):
        for choice in pattern.choices:
            yield from _match(choice, operand, found)
    elif not isinstance(operand, Tensor):
        return
    elif isinstance(pattern, Const) and is_constant(operand):
        yield from found.naming(pattern.name, operand)
    elif isinstance(pattern, Op) and is_node(operand):
        yield from _match_op(pattern, operand, found)
    elif isinstance(pattern, Chain):
        yield from _match_chain(pattern, operand, found)


def _match_op(pattern: Op, node: Tensor, found: Found) -> Iterator[Found]:
    call = call_of(node)
    if pattern.ops is not None and call.op not in pattern.ops:
        return
    if any(name not in call.attrs or call.attrs[name] != value for name, value in pattern.attrs.items()):
        return
    operands = operands_of(call)
    if len(operands) < len(pattern.operands):
        return
    if pattern.shared:
        found = replace(found, shared=(*found.shared, node))
    else:
        found = replace(found, private=(*found.private, node))
    may_swap = call.definition.operator.is_commutative and pattern.operands and operands[0] is not operands[-1]
    for order in (operands, operands[::-1]) if may_swap else (operands,):
        for named in found.naming(pattern.name, node):
            yield from _match_all(pattern.operands, order, named)


def _match_all(patterns: Sequence[Pattern], operands: Sequence[Operand], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for further in _match(patterns[0], operands[0], found):
        yield from _match_all(patterns[1:], operands[1:], further)


def _match_chain(pattern: Chain, end: Tensor, found: Found) -> Iterator[Found]:
    """Walks back from `end`, nearest first, and tries each tensor that it reaches as the chain's source."""
    followers: dict[Tensor, list[Tensor]] = {end: []}
    pending = collections.deque([end])
    while pending and len(followers) <= _LONGEST_CHAIN:
        node = pending.popleft()
        for source in dict.fromkeys(call_of(node).inputs) if is_node(node) else ():
            if pattern.through(node, source):
                if source not in followers:
                    pending.append(source)
                followers.setdefault(source, []).append(node)
    for source in followers:
        for further in _match(pattern.source, source, found):
            nodes = _after(source, followers)
            yield from replace(further, private=(*further.private, *nodes)).naming(pattern.name, nodes)


def _after(source: Tensor, followers: Mapping[Tensor, Sequence[Tensor]]) -> list[Tensor]:
    """The nodes that follow from `source`, each after those that it reads."""
    return postorder([source], followers.__getitem__)[-2::-1]
