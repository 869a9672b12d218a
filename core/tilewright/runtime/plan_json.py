"""A Plan as JSON, as the cache and version 2 of an export store it.

Sizes and conditions form a graph, whose nodes are the rows of the table `sizes`. Each node is stored once, and refers
only to earlier rows. Elsewhere a size is a number, or `[row]`. A row is one of:

    ["dim", name]                       ["sum", constant, [size, coefficient], ...]
    ["named", name, size]               ["mul", size, size, ...]
    ["div" | "mod" | "min" | "max", size, size]
    ["below_zero", size]                ["not" | "and" | "or" | "xor", condition, ...]       ["const", true | false]

A statement is an object with the fields of its class in `plan.py`, and the key `do` for its kind.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

from tilewright.ir import expr, index
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Atom, Binary, Dim, Index, Named, ProductAtom, Size, as_index, as_size
from tilewright.ir.kernel import Texture
from tilewright.ir.tensor import Check
from tilewright.runtime.plan import (
    Append,
    Branch,
    InPlaceState,
    Launch,
    LaunchGrid,
    Phase,
    Place,
    Plan,
    PlanStatement,
    Provisos,
    ReadSize,
    Reserve,
    SetSizes,
    Signature,
    Statements,
    Swap,
    TensorInfo,
    Unread,
    While,
)

_KINDS: dict[str, tuple[type[Any], dict[str, str]]] = {
    "check": (Check, {"condition": "condition", "message": "plain"}),
    "reserve": (Reserve, {"buffer": "plain", "bytes": "size"}),
    "launch": (Phase, {"steps": "launches", "arena_bytes": "size", "worker_bytes": "size", "kept_bytes": "size"}),
    "read": (ReadSize, {"dim": "dim", "buffer": "plain", "dtype": "dtype", "message": "plain"}),
    "set": (SetSizes, {"dims": "dims", "values": "sizes"}),
    "append": (Append, {"buffer": "plain", "offset": "size", "source": "plain", "bytes": "size"}),
    "swap": (Swap, {"first": "plain", "second": "plain"}),
    "if": (Branch, {"label": "plain", "condition": "condition", "then": "statements", "otherwise": "statements"}),
    "while": (While, {"label": "plain", "iteration": "dim", "condition": "condition", "body": "statements"}),
}
"""The class of each kind of statement. Each field names the method of the writer and the reader that converts it."""
_KIND_OF_CLASS = {statement_class: kind for kind, (statement_class, _) in _KINDS.items()}


def plan_to_json(plan: Plan) -> dict[str, Any]:
    writer = JSONWriter()
    signature = plan.signature
    state = [
        [x.name, x.axis, *writer.sizes([x.length, x.next_length]), x.is_tiled, x.is_narrowed] for x in signature.state
    ]
    optional_inputs, assumed, unread = signature.provisos
    provisos = [writer.infos(optional_inputs), [*map(writer.condition, assumed)], unread]
    return {
        "sizes": writer.table,
        "inputs": writer.infos(signature.inputs),
        "outputs": writer.infos(signature.outputs),
        "checks": [[writer.condition(check.condition), check.message] for check in signature.checks],
        "counted": [[writer.dim(dim), message] for dim, message in signature.counted],
        **({"state": state} if state else {}),
        **({"provisos": provisos} if any(provisos) else {}),
        "updated_inputs": list(plan.updated_inputs),
        "body": writer.statements(plan.body),
    }


def plan_from_json(data: dict[str, Any]) -> Plan:
    reader = JSONReader(data["sizes"])
    optional_inputs, assumed, unread = data.get("provisos", ([], [], []))
    signature = Signature(
        reader.infos(data["inputs"]),
        reader.infos(data["outputs"]),
        tuple(Check(reader.condition(condition), message) for condition, message in data["checks"]),
        tuple((reader.dim(dim), message) for dim, message in data["counted"]),
        state=tuple(InPlaceState(*x[:2], *reader.sizes(x[2:4]), *x[4:]) for x in data.get("state", ())),
        provisos=Provisos(
            reader.infos(optional_inputs), tuple(map(reader.condition, assumed)), tuple(map(Unread._make, unread))
        ),
    )
    return Plan(signature, reader.statements(data["body"]), tuple(data["updated_inputs"]))


class JSONWriter:
    """Turns the parts of a Plan into JSON. The `given` sizes count as the first rows, and are left out of the table."""

    def __init__(self, given: Iterable[Dim] = ()) -> None:
        self.table: list[list[Any]] = []
        self._rows: dict[object, int] = {dim: row for row, dim in enumerate(given)}
        self._first_row = len(self._rows)

    def _add(self, node: object, row: list[Any]) -> None:
        self._rows[node] = self._first_row + len(self.table)
        self.table.append(row)

    def size(self, size: Size) -> Any:
        size = as_index(size)
        if not size.terms:
            return size.const
        if size.atom is not None:
            return self.dim(size.atom)
        if size not in self._rows:
            self._add(size, ["sum", size.const, *([self.dim(atom), factor] for atom, factor in size.terms)])
        return [self._rows[size]]

    def dim(self, atom: Atom) -> Any:
        if atom in self._rows:
            return [self._rows[atom]]
        if isinstance(atom, Named):
            for named in index.definitions([atom], self._rows):
                self._add(named, ["named", named.name, self.size(named.definition)])
        elif isinstance(atom, ProductAtom):
            self._add(atom, ["mul", *map(self.dim, atom.factors)])
        elif isinstance(atom, Binary):
            self._add(atom, [atom.op, self.size(atom.a), self.size(atom.b)])
        else:
            self._add(atom, ["dim", cast(Dim, atom).name])
        return [self._rows[atom]]

    def condition(self, condition: Expr) -> Any:
        if condition not in self._rows:
            if condition.op == "below_zero":
                operands = [self.size(condition.args[0])]
            elif condition.op == "const":
                operands = [bool(condition.args[0])]
            else:
                operands = [*map(self.condition, condition.args)]
            self._add(condition, [condition.op, *operands])
        return [self._rows[condition]]

    def plain(self, value: object) -> Any:
        return value

    def dtype(self, dtype: DType) -> str:
        return str(dtype)

    def sizes(self, sizes: Iterable[Size]) -> list[Any]:
        return [*map(self.size, sizes)]

    def dims(self, dims: Iterable[Dim]) -> list[Any]:
        return [*map(self.dim, dims)]

    def infos(self, infos: Iterable[TensorInfo]) -> list[Any]:
        return [[info.name, str(info.dtype), self.sizes(info.shape)] for info in infos]

    def launches(self, launches: Iterable[Launch]) -> list[Any]:
        return [
            {
                "kernel": launch.kernel,
                "arguments": [[x.buffer, self.size(x.offset), self.size(x.bytes), x.texture] for x in launch.arguments],
                "dims": self.sizes(launch.dims),
                "workspace": self.size(launch.workspace),
                "sites": launch.sites,
                "label": launch.label,
                "grid": launch.grid and self._grid(launch.grid),
            }
            for launch in launches
        ]

    def _grid(self, grid: LaunchGrid) -> list[Any]:
        return [self.sizes(grid.blocks), grid.threads, None if grid.reach is None else self.size(grid.reach)]

    def statements(self, statements: Iterable[PlanStatement]) -> list[Any]:
        written = []
        for statement in statements:
            kind = _KIND_OF_CLASS[type(statement)]
            fields = {name: getattr(self, form)(getattr(statement, name)) for name, form in _KINDS[kind][1].items()}
            written.append({"do": kind, **fields})
        return written


class JSONReader:
    """Reads what a `JSONWriter` wrote. The `given` sizes take the places of those that it was given."""

    def __init__(self, table: Iterable[list[Any]], given: Iterable[Dim] = ()) -> None:
        self._nodes: list[Any] = [dim.index for dim in given]
        for kind, *operands in table:
            self._nodes.append(self._node(kind, operands))

    def _node(self, kind: str, operands: list[Any]) -> Index | Expr:
        match kind:
            case "dim":
                return index.dim(operands[0])
            case "named":
                return index.named(self.size(operands[1]), operands[0])
            case "sum":
                return index.linear([(self.dim(atom), factor) for atom, factor in operands[1:]], operands[0])
            case "mul":
                return index.product(map(self.dim, operands)).index
            case "div" | "mod" | "min" | "max":
                return index.plain_binary(kind, *map(self.size, operands))
            case "below_zero":
                return expr.below_zero(self.size(operands[0]))
            case "const":
                return expr.TRUE if operands[0] else expr.FALSE
        return expr.make(kind, DType.BOOL, *map(self.condition, operands))

    def size(self, data: Any) -> Index:
        return as_index(data if isinstance(data, int) else self._nodes[data[0]])

    def dim(self, data: Any) -> Dim:
        return cast(Dim, self.size(data).atom)

    def condition(self, data: Any) -> Expr:
        return cast(Expr, self._nodes[data[0]])

    def plain(self, data: Any) -> Any:
        return data

    def dtype(self, data: str) -> DType:
        return DType(data)

    def sizes(self, data: list[Any]) -> tuple[Index, ...]:
        return tuple(map(self.size, data))

    def dims(self, data: list[Any]) -> tuple[Dim, ...]:
        return tuple(map(self.dim, data))

    def infos(self, data: list[Any]) -> tuple[TensorInfo, ...]:
        return tuple(
            TensorInfo(name, DType(dtype), tuple(map(as_size, self.sizes(shape)))) for name, dtype, shape in data
        )

    def launches(self, data: list[Any]) -> tuple[Launch, ...]:
        return tuple(
            Launch(
                launch["kernel"],
                tuple(self._place(*place) for place in launch["arguments"]),
                self.sizes(launch["dims"]),
                self.size(launch["workspace"]),
                tuple(launch["sites"]),
                launch["label"],
                launch["grid"] and self._grid(*launch["grid"]),
            )
            for launch in data
        )

    def _place(self, buffer: str, offset: Any, size: Any, texture: Any) -> Place:
        return Place(buffer, self.size(offset), self.size(size), texture and (Texture(*texture[0]), DType(texture[1])))

    def _grid(self, blocks: list[Any], threads: list[int], reach: Any) -> LaunchGrid:
        return LaunchGrid(self.sizes(blocks), tuple(threads), None if reach is None else self.size(reach))

    def statements(self, data: list[Any]) -> Statements:
        statements = []
        for item in data:
            statement_class, fields = _KINDS[item["do"]]
            statements.append(
                statement_class(**{name: getattr(self, form)(item[name]) for name, form in fields.items()})
            )
        return tuple(statements)
