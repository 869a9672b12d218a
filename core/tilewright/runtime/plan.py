"""The Plan: everything about a compiled model but its kernels' code and its weights. It converts to and from JSON."""

from __future__ import annotations

import enum
import functools
import json
from dataclasses import dataclass, fields
from typing import Any, cast

from tilewright.ir import expr, index
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Atom, Binary, Dim, Index, Product, as_index, as_size
from tilewright.ir.kernel import Texture
from tilewright.ir.tensor import Check, Shape


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a model. Sizes that are open are expressions over `tw.dim`s."""

    name: str
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"

    @functools.cached_property
    def open_axes(self) -> list[tuple[int, Dim]]:
        """The axes that are a symbolic size and nothing more."""
        return [(axis, dim) for axis, size in enumerate(self.shape) if isinstance(dim := as_index(size).atom, Dim)]


@dataclass(frozen=True)
class Signature:
    """What a model takes and gives, and the conditions that its sizes must meet."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    checks: tuple[Check, ...] = ()
    counted: tuple[tuple[Dim, str], ...] = ()
    """The sizes that depend on data, in order, each with the message for a negative one."""

    @property
    def dims(self) -> list[Dim]:
        """The symbolic sizes, in the order in which a run passes their values."""
        given = dict.fromkeys(dim for info in self.inputs for _, dim in info.open_axes)
        return [*given, *(dim for dim, _ in self.counted)]


class Space(enum.StrEnum):
    CALLER = "caller"
    SIZES = "sizes"
    WEIGHTS = "weights"
    ARENA = "arena"


@dataclass(frozen=True)
class Place:
    """Where a buffer is: a position among the caller's inputs and then outputs, or else an offset in bytes."""

    space: Space
    position: Index
    bytes: Index = ZERO
    texture: tuple[Texture, DType] | None = None

    def to_json(self) -> list[Any]:
        return [self.space, _write(self.position), _write(self.bytes), self.texture]

    @staticmethod
    def from_json(data: list[Any]) -> Place:
        space, position, size, texture = data
        return Place(Space(space), _read(position), _read(size), texture and (Texture(*texture[0]), DType(texture[1])))


@dataclass(frozen=True)
class LaunchGrid:
    """A GPU's blocks and threads along x, y and z, and the `reach` of 32-bit indices; None for 64-bit ones."""

    blocks: tuple[Index, ...]
    threads: tuple[int, ...]
    reach: Index | None

    def to_json(self) -> list[Any]:
        return [[*map(_write, self.blocks)], self.threads, None if self.reach is None else _write(self.reach)]

    @staticmethod
    def from_json(data: list[Any]) -> LaunchGrid:
        blocks, threads, reach = data
        return LaunchGrid(tuple(map(_read, blocks)), tuple(threads), None if reach is None else _read(reach))


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. `sites` are the messages for the values that it may leave in the status word."""

    kernel: str
    arguments: tuple[Place, ...]
    dims: tuple[Index, ...]
    workspace: Index
    sites: tuple[str, ...]
    label: str
    grid: LaunchGrid | None = None


@dataclass(frozen=True)
class Phase:
    """Steps that run in one native call. Each phase but the last finds one more of the sizes that depend on data."""

    steps: tuple[Launch, ...]
    arena_bytes: Index
    """The arena only grows from phase to phase, and what it holds stays where it is."""
    worker_bytes: Index
    """Each thread's own slice, which follows the rest of the arena."""

    def to_json(self) -> dict[str, Any]:
        steps = [
            {
                "kernel": step.kernel,
                "arguments": [place.to_json() for place in step.arguments],
                "dims": [*map(_write, step.dims)],
                "workspace": _write(step.workspace),
                "sites": step.sites,
                "label": step.label,
                "grid": step.grid and step.grid.to_json(),
            }
            for step in self.steps
        ]
        return {"steps": steps, "arena_bytes": _write(self.arena_bytes), "worker_bytes": _write(self.worker_bytes)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Phase:
        steps = tuple(
            Launch(
                step["kernel"],
                tuple(map(Place.from_json, step["arguments"])),
                tuple(map(_read, step["dims"])),
                _read(step["workspace"]),
                tuple(step["sites"]),
                step["label"],
                step["grid"] and LaunchGrid.from_json(step["grid"]),
            )
            for step in data["steps"]
        )
        return Phase(steps, _read(data["arena_bytes"]), _read(data["worker_bytes"]))


DISPUTED_STOP = "its body says to stop, which runtimes disagree on unless the loop has a condition input"
SIZE_INPUT = "size "
"""Starts the names of a part's last inputs. Each has the shape `[size, 0]`, and brings a size that no other has."""


@dataclass(frozen=True)
class Block:
    """Steps that pass tensors to each other by name. A tensor gives its open sizes their values as it is named."""

    inputs: tuple[TensorInfo, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Branch:
    label: str
    condition: str
    otherwise: Block
    then: Block
    outputs: tuple[TensorInfo, ...]


@dataclass(frozen=True)
class Loop:
    """The body takes the turn's number and the carried tensors, which keep those names after the loop.

    It gives a condition if it `may_stop`, the carried tensors, and a row of each of the `stacks`.
    """

    label: str
    count: str | None
    condition: str | None
    initial: tuple[str, ...]
    turn: Index
    """The turn's number as a size."""
    body: Block
    may_stop: bool
    is_strict: bool
    """Whether it is an error to stop before the count."""
    stacks: tuple[TensorInfo, ...]
    empty_shapes: tuple[Shape, ...]
    """Those of the stacks after no turns."""


Step = int | Branch | Loop
"""A number runs that part of the Plan, on the tensors that its signature names."""


@dataclass(frozen=True)
class Plan:
    """One with branches or loops has no phases of its own, but `parts` that do, and a `main` block that runs them."""

    signature: Signature
    phases: tuple[Phase, ...]
    parts: tuple[Plan, ...] = ()
    main: Block | None = None

    def to_json(self) -> dict[str, Any]:
        def infos(infos: tuple[TensorInfo, ...]) -> list[Any]:
            return [[info.name, info.dtype, [_write(as_index(size)) for size in info.shape]] for info in infos]

        return {
            "inputs": infos(self.signature.inputs),
            "outputs": infos(self.signature.outputs),
            "checks": [[_write_condition(check.condition), check.message] for check in self.signature.checks],
            "counted": [[dim.name, message] for dim, message in self.signature.counted],
            "phases": [phase.to_json() for phase in self.phases],
            **({"parts": [part.to_json() for part in self.parts], "main": _write_flow(self.main)} if self.main else {}),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Plan:
        def infos(items: list[Any]) -> tuple[TensorInfo, ...]:
            return tuple(TensorInfo(n, DType(t), tuple(as_size(_read(s)) for s in shape)) for n, t, shape in items)

        checks = tuple(Check(_read_condition(condition), message) for condition, message in data["checks"])
        counted = tuple((cast(Dim, index.dim(name).atom), message) for name, message in data["counted"])
        signature = Signature(infos(data["inputs"]), infos(data["outputs"]), checks, counted)
        parts = tuple(map(Plan.from_json, data.get("parts", ())))
        return Plan(signature, tuple(map(Phase.from_json, data["phases"])), parts, _read_flow(data.get("main")))


_FLOW_KINDS: dict[str, Any] = {"tensor": TensorInfo, "block": Block, "if": Branch, "loop": Loop}


def _write_flow(value: Any) -> Any:
    """A tuple is a list, and a size, a type or one of `_FLOW_KINDS` is `{kind: contents}`."""
    if isinstance(value, tuple):
        return [*map(_write_flow, value)]
    if isinstance(value, Index | DType):
        return {"size": _write(value)} if isinstance(value, Index) else {"dtype": value}
    for kind, made_by in _FLOW_KINDS.items():
        if isinstance(value, made_by):
            return {kind: {field.name: _write_flow(getattr(value, field.name)) for field in fields(value)}}
    return value


def _read_flow(data: Any) -> Any:
    if not isinstance(data, dict):
        return tuple(map(_read_flow, data)) if isinstance(data, list) else data
    ((kind, contents),) = data.items()
    if kind in _FLOW_KINDS:
        return _FLOW_KINDS[kind](**{name: _read_flow(value) for name, value in contents.items()})
    return _read(contents) if kind == "size" else DType(contents)


def _write(size: Index) -> Any:
    """A number, or `[const, [atom, coef], ...]`."""
    return [size.const, *([_write_atom(atom), coef] for atom, coef in size.terms)] if size.terms else size.const


def _write_atom(atom: Atom) -> Any:
    if isinstance(atom, Product):
        return ["mul", *map(_write_atom, atom.factors)]
    if isinstance(atom, Binary):
        return [atom.op, _write(atom.a), _write(atom.b)]
    assert isinstance(atom, Dim)
    return atom.name


def _read(data: Any) -> Index:
    return as_index(data) if isinstance(data, int) else _read_text(json.dumps(data))


@functools.lru_cache(256)
def _read_text(text: str) -> Index:
    """A plan has the same few offsets in step after step."""
    data = json.loads(text)
    return sum((_read_atom(atom) * coef for atom, coef in data[1:]), as_index(data[0]))


def _read_atom(data: Any) -> Index:
    if isinstance(data, str):
        return index.dim(data)
    if data[0] == "mul":
        return as_index(index.volume(map(_read_atom, data[1:])))
    return index.binary(data[0], _read(data[1]), _read(data[2]))


def _write_condition(condition: Expr) -> Any:
    if condition.op == "below_zero":
        return [condition.op, _write(condition.args[0])]
    return [condition.op, *map(_write_condition, condition.args)]


def _read_condition(data: Any) -> Expr:
    if data[0] == "below_zero":
        return expr.below_zero(_read(data[1]))
    return expr.make(data[0], DType.BOOL, *map(_read_condition, data[1:]))
