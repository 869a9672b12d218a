"""The Plan: everything about a compiled model but its kernels' code and its weights. It converts to and from JSON."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, fields
from typing import Any, cast

from tilewright.ir import index
from tilewright.ir.dtype import DType
from tilewright.ir.index import ZERO, Dim, Index, Named, Uses, as_index, as_size
from tilewright.ir.kernel import Texture
from tilewright.ir.tensor import Check, Shape
from tilewright.runtime.size_json import SizeReader, SizeWriter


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
        """The axes that give a symbolic size its value, since they are that size and nothing more."""
        atoms = enumerate(as_index(size).atom for size in self.shape)
        return [(axis, atom) for axis, atom in atoms if isinstance(atom, Dim) and not isinstance(atom, Named)]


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

    def phase_of(self, uses: Uses) -> int:
        """The first phase in which a run knows all of these sizes."""
        phases = self._phases
        for size in index.definitions(uses, phases):
            phases[size] = max(phases.get(used, 0) for used in size.definition.uses)
        return max((phases.get(used, 0) for used in uses), default=0)

    @functools.cached_property
    def _phases(self) -> dict[object, int]:
        return {dim: number for number, (dim, _) in enumerate(self.counted, start=1)}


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

    def to_json(self, sizes: SizeWriter) -> list[Any]:
        return [self.space, sizes.size(self.position), sizes.size(self.bytes), self.texture]

    @staticmethod
    def from_json(data: list[Any], sizes: SizeReader) -> Place:
        space, position, size, texture = data
        return Place(
            Space(space), sizes.size(position), sizes.size(size), texture and (Texture(*texture[0]), DType(texture[1]))
        )


@dataclass(frozen=True)
class LaunchGrid:
    """A GPU's blocks and threads along x, y and z, and the `reach` of 32-bit indices; None for 64-bit ones."""

    blocks: tuple[Index, ...]
    threads: tuple[int, ...]
    reach: Index | None

    def to_json(self, sizes: SizeWriter) -> list[Any]:
        return [[*map(sizes.size, self.blocks)], self.threads, None if self.reach is None else sizes.size(self.reach)]

    @staticmethod
    def from_json(data: list[Any], sizes: SizeReader) -> LaunchGrid:
        blocks, threads, reach = data
        return LaunchGrid(tuple(map(sizes.size, blocks)), tuple(threads), None if reach is None else sizes.size(reach))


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

    def to_json(self, sizes: SizeWriter) -> dict[str, Any]:
        steps = [
            {
                "kernel": step.kernel,
                "arguments": [place.to_json(sizes) for place in step.arguments],
                "dims": [*map(sizes.size, step.dims)],
                "workspace": sizes.size(step.workspace),
                "sites": step.sites,
                "label": step.label,
                "grid": step.grid and step.grid.to_json(sizes),
            }
            for step in self.steps
        ]
        return {
            "steps": steps,
            "arena_bytes": sizes.size(self.arena_bytes),
            "worker_bytes": sizes.size(self.worker_bytes),
        }

    @staticmethod
    def from_json(data: dict[str, Any], sizes: SizeReader) -> Phase:
        steps = tuple(
            Launch(
                step["kernel"],
                tuple(Place.from_json(place, sizes) for place in step["arguments"]),
                tuple(map(sizes.size, step["dims"])),
                sizes.size(step["workspace"]),
                tuple(step["sites"]),
                step["label"],
                step["grid"] and LaunchGrid.from_json(step["grid"], sizes),
            )
            for step in data["steps"]
        )
        return Phase(steps, sizes.size(data["arena_bytes"]), sizes.size(data["worker_bytes"]))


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

    def weight_offsets(self) -> list[int]:
        """The offsets of the weights that the launches read, in ascending order."""
        places = (place for phase in self.phases for step in phase.steps for place in step.arguments)
        return sorted({place.position.const for place in places if place.space is Space.WEIGHTS})

    def to_json(self) -> dict[str, Any]:
        """It has the key "named" only if some size has a name. The parts share that one table."""
        sizes = SizeWriter()
        data = self._to_json(sizes)
        return {"named": sizes.table, **data} if sizes.table else data

    def _to_json(self, sizes: SizeWriter) -> dict[str, Any]:
        def infos(infos: tuple[TensorInfo, ...]) -> list[Any]:
            return [[info.name, info.dtype, [sizes.size(as_index(size)) for size in info.shape]] for info in infos]

        data = {
            "inputs": infos(self.signature.inputs),
            "outputs": infos(self.signature.outputs),
            "checks": [[sizes.condition(check.condition), check.message] for check in self.signature.checks],
            "counted": [[dim.name, message] for dim, message in self.signature.counted],
            "phases": [phase.to_json(sizes) for phase in self.phases],
        }
        if self.main:
            data["parts"] = [part._to_json(sizes) for part in self.parts]
            data["main"] = _write_flow(self.main, sizes)
        return data

    @staticmethod
    def from_json(data: dict[str, Any]) -> Plan:
        return Plan._from_json(data, SizeReader(data.get("named", ())))

    @staticmethod
    def _from_json(data: dict[str, Any], sizes: SizeReader) -> Plan:
        def infos(items: list[Any]) -> tuple[TensorInfo, ...]:
            return tuple(TensorInfo(n, DType(t), tuple(as_size(sizes.size(s)) for s in shape)) for n, t, shape in items)

        checks = tuple(Check(sizes.condition(condition), message) for condition, message in data["checks"])
        counted = tuple((cast(Dim, index.dim(name).atom), message) for name, message in data["counted"])
        signature = Signature(infos(data["inputs"]), infos(data["outputs"]), checks, counted)
        parts = tuple(Plan._from_json(part, sizes) for part in data.get("parts", ()))
        phases = tuple(Phase.from_json(phase, sizes) for phase in data["phases"])
        return Plan(signature, phases, parts, _read_flow(data.get("main"), sizes))


_FLOW_KINDS: dict[str, Any] = {"tensor": TensorInfo, "block": Block, "if": Branch, "loop": Loop}


def _write_flow(value: Any, sizes: SizeWriter) -> Any:
    """A tuple is a list, and a size, a type or one of `_FLOW_KINDS` is `{kind: contents}`."""
    if isinstance(value, tuple):
        return [_write_flow(item, sizes) for item in value]
    if isinstance(value, Index | DType):
        return {"size": sizes.size(value)} if isinstance(value, Index) else {"dtype": value}
    for kind, made_by in _FLOW_KINDS.items():
        if isinstance(value, made_by):
            return {kind: {field.name: _write_flow(getattr(value, field.name), sizes) for field in fields(value)}}
    return value


def _read_flow(data: Any, sizes: SizeReader) -> Any:
    if not isinstance(data, dict):
        return tuple(_read_flow(item, sizes) for item in data) if isinstance(data, list) else data
    ((kind, contents),) = data.items()
    if kind in _FLOW_KINDS:
        return _FLOW_KINDS[kind](**{name: _read_flow(value, sizes) for name, value in contents.items()})
    return sizes.size(contents) if kind == "size" else DType(contents)
