"""The Plan: everything about a compiled model but its kernels' code and its weights.

A Plan is a list of statements over named buffers and symbolic sizes. This one doubles `x` as often as `n` says:

    reserve "x", and launch a copy of "input 0" into it
    read the size `count` from "input 1"
    while iteration < count:
        reserve "next x", and launch a kernel that reads "x" and writes "next x"
        swap "x" and "next x"
    reserve "output 0", and launch a copy of "x" into it

It has two consumers. `backends/cpu/llvm/entry.py` compiles it to machine code, and `walker.py` follows it in Python.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilewright.ir import index
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Dim, Index, Named, Uses, as_index, volume
from tilewright.ir.kernel import Texture
from tilewright.ir.tensor import Check, Shape

SIZE_LIMIT = 1 << 56
"""Every axis of an input, size from data and number of elements is below this."""
WEIGHTS = "weights"
ARENA = "arena"
"""The buffer that holds the tensors between kernels, each at an offset that its lifetime allows."""


def input_buffer(position: int) -> str:
    return f"input {position}"


def output_buffer(position: int) -> str:
    return f"output {position}"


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

    @property
    def bytes(self) -> Index:
        return as_index(volume(self.shape)) * self.dtype.bytes


def has_shared_names(infos: Iterable[TensorInfo]) -> bool:
    """Whether two axes of these tensors have one symbolic size."""
    sizes = [size for info in infos for _, size in info.open_axes]
    return len(set(sizes)) < len(sizes)


SEED_INPUT = TensorInfo("<seed>", DType.UINT64, (2,))
"""The last input of a model with random operators, which callers do not give. See `randomness.py`."""


@dataclass(frozen=True)
class InPlaceState:
    """An input that each run updates where it lies. If it grows along `axis`, its size there is its capacity."""

    name: str
    axis: int | None = None
    length: Index = ZERO
    """The open size that says how many positions are in use when a run starts."""
    next_length: Index = ZERO
    is_tiled: bool = False
    """Whether the model's (..., positions, width) lie as (..., tiles, width, `TILE` positions)."""
    is_narrowed: bool = False
    """Whether the model's float32 is kept as float16."""

    @property
    def length_dim(self) -> Dim:
        assert isinstance(self.length.atom, Dim)
        return self.length.atom


class Unread(NamedTuple):
    """An input that a run does not read if another input, which is one boolean, has this value."""

    name: str
    flag: str
    value: bool


class Provisos(NamedTuple):
    """What tells `compiler/specialising.py` whether a run needs another build than this one."""

    optional_inputs: tuple[TensorInfo, ...] = ()
    """The inputs that were compiled as their default values."""
    assumed: tuple[Expr, ...] = ()
    """Conditions on the inputs' sizes that the compile relied on."""
    unread: tuple[Unread, ...] = ()


@dataclass(frozen=True)
class Signature:
    """What a model takes and gives, and the conditions that its sizes must meet."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    checks: tuple[Check, ...] = ()
    counted: tuple[tuple[Dim, str], ...] = ()
    """The sizes that depend on data, in order, each with the message for a negative one."""
    inherited: tuple[Dim, ...] = ()
    """For a part of a model: the sizes that are known before it starts, whether or not its inputs show them."""
    state: tuple[InPlaceState, ...] = ()
    provisos: Provisos = Provisos()  # noqa: RUF009 (it is a tuple)

    @property
    def is_random(self) -> bool:
        """Whether the model has random operators."""
        return bool(self.inputs) and self.inputs[-1].name == SEED_INPUT.name

    @property
    def given_inputs(self) -> tuple[TensorInfo, ...]:
        """The inputs that a caller gives."""
        return self.inputs[:-1] if self.is_random else self.inputs

    @property
    def initial_dims(self) -> list[Dim]:
        """The symbolic sizes that are known when a run starts."""
        shown = (dim for info in self.inputs for _, dim in info.open_axes)
        lengths = (kept.length_dim for kept in self.state if kept.axis is not None)
        return list(dict.fromkeys([*shown, *self.inherited, *lengths]))

    @property
    def dims(self) -> list[Dim]:
        """The symbolic sizes, in the order in which a run finds them."""
        return [*self.initial_dims, *(dim for dim, _ in self.counted)]

    @property
    def initial_checks(self) -> list[Check]:
        """The checks that the shapes of the inputs decide."""
        return [check for check in self.checks if self.phase_of(check.condition.uses) == 0]

    def phase_of(self, uses: Uses) -> int:
        """Return how many of the `counted` sizes a run must find before it knows all of these sizes."""
        if not self.counted:
            return 0
        phases = self._phases
        for size in index.definitions(uses, phases):
            phases[size] = max(phases.get(used, 0) for used in size.definition.uses)
        return max((phases.get(used, 0) for used in uses), default=0)

    @functools.cached_property
    def _phases(self) -> dict[object, int]:
        return {dim: number for number, (dim, _) in enumerate(self.counted, start=1)}


@dataclass(frozen=True)
class Place:
    """The bytes that a kernel takes as one argument. Only the weights and the arena have offsets other than zero."""

    buffer: str
    offset: Index = ZERO
    bytes: Index = ZERO
    texture: tuple[Texture, DType] | None = None


@dataclass(frozen=True)
class LaunchGrid:
    """A GPU's blocks and threads along x, y and z, and the `reach` of 32-bit indices; None for 64-bit ones."""

    blocks: tuple[Index, ...]
    threads: tuple[int, ...]
    reach: Index | None


@dataclass(frozen=True, eq=False)
class Launch:
    """One call of a kernel. Two of its arguments may be the same place, which it then updates."""

    kernel: str
    arguments: tuple[Place, ...]
    dims: tuple[Index, ...]
    workspace: Index
    """The offset in the arena of the kernel's own scratch memory."""
    sites: tuple[str, ...]
    """The messages for the values that the kernel may leave in the status word."""
    label: str
    grid: LaunchGrid | None = None

    @property
    def uses(self) -> set[object]:
        """The symbolic sizes that it depends on."""
        sizes = [*self.dims, self.workspace]
        for place in self.arguments:
            sizes += [place.offset, place.bytes]
        if self.grid is not None:
            sizes += [*self.grid.blocks, ZERO if self.grid.reach is None else self.grid.reach]
        return set[object]().union(*(size.uses for size in sizes))


@dataclass(frozen=True, eq=False)
class Phase:
    """Make the arena large enough for some launches, and run them in order. A GPU queues them all at once."""

    steps: tuple[Launch, ...]
    arena_bytes: Index
    worker_bytes: Index
    """The size of each thread's own slice, which follows the rest of the arena."""
    kept_bytes: Index = ZERO
    """How much of the arena's start holds results of earlier phases, and must survive if the arena grows."""


@dataclass(frozen=True, eq=False)
class Reserve:
    """Give a buffer room for so many bytes. Its contents are lost. For an output, the caller supplies the memory."""

    buffer: str
    bytes: Index


@dataclass(frozen=True, eq=False)
class ReadSize:
    """Give a symbolic size the value of the int64 or the bool that a buffer holds."""

    dim: Dim
    buffer: str
    dtype: DType
    message: str | None = None
    """The error for a negative value. With none, the value only steers the run: a negative one counts as zero, and
    `SIZE_LIMIT` does not apply."""


@dataclass(frozen=True, eq=False)
class SetSizes:
    """Give symbolic sizes new values. All the values are worked out before any size changes."""

    dims: tuple[Dim, ...]
    values: tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Append:
    """Keep the first `offset` bytes of a buffer, and copy the first `bytes` of `source` after them.

    One of the Plan's own buffers grows as it needs to. An output must have been reserved.
    """

    buffer: str
    offset: Index
    source: str
    bytes: Index


@dataclass(frozen=True, eq=False)
class Swap:
    """Exchange the memory of two of the Plan's own buffers, without copying."""

    first: str
    second: str


@dataclass(frozen=True, eq=False)
class Branch:
    """Run one of two lists of statements, as a condition on sizes says."""

    label: str
    condition: Expr
    then: Statements
    otherwise: Statements


@dataclass(frozen=True, eq=False)
class While:
    """Run the body for as long as a condition on sizes holds. `iteration` counts the bodies that have finished."""

    label: str
    iteration: Dim
    condition: Expr
    body: Statements


@dataclass(frozen=True, eq=False)
class RunPart:
    """Run one of the graphs that a model with branches or loops was divided into.

    The names in the part's signature are buffers. The compiler replaces this statement by the part's own, so no code
    generator meets one. A target that interprets graphs runs it as it is.
    """

    number: int


PlanStatement: TypeAlias = Check | Reserve | Phase | ReadSize | SetSizes | Append | Swap | Branch | While | RunPart
Statements: TypeAlias = tuple[PlanStatement, ...]
Enclosing: TypeAlias = tuple[Branch | While, ...]
"""The branches and loops around a statement, the outermost first."""


def walk(statements: Iterable[PlanStatement], enclosing: Enclosing = ()) -> Iterator[tuple[PlanStatement, Enclosing]]:
    """Yield every statement in the order in which it is written, however deeply it is nested."""
    for statement in statements:
        yield statement, enclosing
        if isinstance(statement, Branch):
            yield from walk((*statement.then, *statement.otherwise), (*enclosing, statement))
        elif isinstance(statement, While):
            yield from walk(statement.body, (*enclosing, statement))


@dataclass(frozen=True, eq=False)
class Plan:
    signature: Signature
    body: Statements
    """It assumes that the inputs have been checked against the signature, its `initial_checks` included."""
    updated_inputs: tuple[int, ...] = ()
    """The positions of the inputs that kernels write to."""

    @functools.cached_property
    def statements(self) -> list[PlanStatement]:
        """Every statement, nested ones included."""
        return [statement for statement, _ in walk(self.body)]

    @functools.cached_property
    def phases(self) -> tuple[Phase, ...]:
        """Every phase, including those in branches and loops."""
        return tuple(statement for statement in self.statements if isinstance(statement, Phase))

    @functools.cached_property
    def launches(self) -> list[Launch]:
        return [launch for phase in self.phases for launch in phase.steps]

    @functools.cached_property
    def first_phase(self) -> Phase | None:
        """The phase that every run starts with, whose sizes the inputs decide; None if there is no such phase."""
        first = next((statement for statement in self.body if not isinstance(statement, Check | Reserve)), None)
        return first if isinstance(first, Phase) else None

    @functools.cached_property
    def input_buffers(self) -> dict[str, int]:
        """The position of each input, by the name of its buffer."""
        return {input_buffer(position): position for position in range(len(self.signature.inputs))}

    @functools.cached_property
    def output_buffers(self) -> dict[str, int]:
        """The position of each output, by the name of its buffer."""
        return {output_buffer(position): position for position in range(len(self.signature.outputs))}

    def named_sizes(self) -> list[Named]:
        """Return every named size that the signature or a statement depends on."""
        signature = self.signature
        sizes: list[Index | Expr] = [as_index(n) for x in (*signature.inputs, *signature.outputs) for n in x.shape]
        for statement in (*signature.checks, *self.statements):
            match statement:
                case Check() | Branch() | While():
                    sizes.append(statement.condition)
                case Reserve():
                    sizes.append(statement.bytes)
                case Phase():
                    sizes += [statement.arena_bytes, statement.worker_bytes, statement.kept_bytes]
                case SetSizes():
                    sizes += statement.values
                case Append():
                    sizes += [statement.offset, statement.bytes]
        uses = set[object]().union(*(size.uses for size in sizes), *(launch.uses for launch in self.launches))
        return index.definitions(uses)

    def weight_offsets(self) -> list[int]:
        """Return the offsets of the weights that the launches read, in ascending order."""
        places = (place for launch in self.launches for place in launch.arguments)
        return sorted({place.offset.const for place in places if place.buffer == WEIGHTS})
