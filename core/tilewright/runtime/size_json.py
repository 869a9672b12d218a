"""Sizes, and conditions on them, as the JSON of a Plan.

A size is a number, or `[const, [atom, coef], ...]`. An atom is the name of an open size, `["mul", atom, ...]`,
`[op, size, size]`, or `["named", n]` for row `n` of the table of named sizes. A row is `[name, size]`, and refers only
to the rows before it.
"""

import json
from collections.abc import Iterable
from typing import Any

from tilewright.ir import expr, index
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Atom, Binary, Dim, Index, Named, Product


class SizeWriter:
    def __init__(self) -> None:
        self.table: list[list[Any]] = []
        """The named sizes that have been written so far."""
        self._rows: dict[Named, int] = {}

    def size(self, size: Index) -> Any:
        return [size.const, *([self._atom(atom), coef] for atom, coef in size.terms)] if size.terms else size.const

    def condition(self, condition: Expr) -> Any:
        if condition.op == "below_zero":
            return [condition.op, self.size(condition.args[0])]
        return [condition.op, *map(self.condition, condition.args)]

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Product):
            return ["mul", *map(self._atom, atom.factors)]
        if isinstance(atom, Binary):
            return [atom.op, self.size(atom.a), self.size(atom.b)]
        if isinstance(atom, Named):
            for size in index.definitions([atom], self._rows):
                self.table.append([size.name, self.size(size.definition)])
                self._rows[size] = len(self._rows)
            return ["named", self._rows[atom]]
        assert isinstance(atom, Dim)
        return atom.name


class SizeReader:
    def __init__(self, table: Iterable[list[Any]]) -> None:
        self._named: list[Atom] = []
        self._by_text: dict[str, Index] = {}
        """A plan has the same few offsets in step after step."""
        for name, definition in table:
            self._named.append(_atom_of(index.named(self.size(definition), name)))

    def size(self, data: Any) -> Index:
        if isinstance(data, int):
            return index.as_index(data)
        text = json.dumps(data)
        if text not in self._by_text:
            self._by_text[text] = index.linear([(self._atom(atom), coef) for atom, coef in data[1:]], data[0])
        return self._by_text[text]

    def condition(self, data: Any) -> Expr:
        if data[0] == "below_zero":
            return expr.below_zero(self.size(data[1]))
        return expr.make(data[0], DType.BOOL, *map(self.condition, data[1:]))

    def _atom(self, data: Any) -> Atom:
        if isinstance(data, str):
            return _atom_of(index.dim(data))
        if data[0] == "named":
            row: int = data[1]
            return self._named[row]
        if data[0] == "mul":
            return index.product(map(self._atom, data[1:]))
        return _atom_of(index.plain_binary(data[0], self.size(data[1]), self.size(data[2])))


def _atom_of(size: Index) -> Atom:
    assert size.atom is not None
    return size.atom
