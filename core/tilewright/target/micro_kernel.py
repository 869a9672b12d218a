"""A micro-kernel: how a CPU takes one step along the depth of a matrix product, described as data.

The CPU templates for products share one driver, which does the tiling, packing, threading and prefetching. A
micro-kernel tells it only what differs from one number format or instruction to the next.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.intrinsic import Intrinsic


@dataclass(frozen=True)
class Encoding:
    """How an operand's elements lie in the memory that the inner loop reads. A subclass may override both methods."""

    stored: DType
    offset: int = 0
    """A number that is added to each element of the data. The driver takes its share out of the sums again."""

    def encode(self, value: Expr) -> Expr:
        """Turn an element of the operand into what is stored. This runs once for each element."""
        stored = value.astype(self.stored)
        return stored + self.offset if self.offset else stored

    def decode(self, stored: Expr, dtype: DType) -> Expr:
        """Turn what is stored into the type that the step multiplies. This runs in registers, at each load."""
        return stored.astype(dtype)


class RegisterTile(NamedTuple):
    """The sums that stay in registers along the depth: some rows by some vectors of columns."""

    rows: int
    vectors: int
    lane_steps: int = 1
    """How many steps one load of a row's data serves."""


def broadcast_registers(tile: RegisterTile) -> int:
    """Count one register for each sum and one for the data; and one for each vector of weights, if rows share them."""
    return tile.rows * tile.vectors + 1 + (tile.vectors if tile.rows > 1 else 1)


def broadcast_cycles(tile: RegisterTile) -> float:
    """Time a step that broadcasts each row's data, on a core that starts two multiply-adds and two loads a cycle."""
    latency = 4
    loads = tile.rows + tile.vectors
    # Fewer loads leave slack for cache misses, the weights' most of all.
    slack = 0.15 * (tile.rows + 2 * tile.vectors)
    return max(tile.rows * tile.vectors / 2, loads / 2, latency) + slack


@dataclass(frozen=True, kw_only=True, eq=False)
class MicroKernel:
    """One way to add the products of a few elements of data and of weights to a register tile of sums."""

    name: str
    """Its value in the knob `instruction`. Of those that share a name, the first that suits a product is used."""
    runs_on: Callable[[Any], bool]
    """Tells whether a `Target` has what it needs."""
    data: Mapping[DType, Encoding]
    """The types of left operand that it takes, each with its encoding."""
    weights: Mapping[DType, Encoding]
    """The types of right operand that it takes, each with its encoding."""
    sums: DType
    instruction: Intrinsic | None = None
    """The step, whose shape also gives the order of packing. With None, it is a vector multiply and add in `sums`."""
    lane_steps: int = 1
    """Above 1, a row's data for so many steps is loaded as one vector, and each step multiplies by one of its lanes."""
    registers: Callable[[RegisterTile], int] = broadcast_registers
    """Counts the vector registers that a tile needs."""
    cycles: Callable[[RegisterTile], float] = broadcast_cycles
    """Times one step of a tile. It serves only to compare the tiles of this micro-kernel."""
    cost: float = 1.0
    """The time for a large product, relative to float32. The cheapest micro-kernel is the default."""
    code_bits: int | None = None
    """If given, it serves block-quantised weights and nothing else. It then need be exact only for data from -127 to
    127, and for codes of up to so many bits, which are never negative unless they have all 8."""
    largest_weight: int | None = None
    """If given, it is exact only for weights of up to this magnitude, and serves only constants that are so small."""

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise Error(f"micro-kernel '{self.name}': {problem}")

    def _problem(self) -> str | None:
        for role, encodings in (("data", self.data), ("weights", self.weights)):
            if not isinstance(encodings, Mapping) or not all(isinstance(e, Encoding) for e in encodings.values()):
                return f"{role} must map each dtype that it takes to an Encoding, got {encodings!r}"
        if any(encoding.offset for encoding in self.weights.values()):
            return "only the encodings of the data may have an offset"
        if self.lane_steps not in (1, 2, 4, 8, 16):
            return f"lane_steps must be a power of two up to 16, got {self.lane_steps!r}"
        if self.instruction is None:
            return None if self.code_bits is None else "one with code_bits needs an instruction"
        if len(self.instruction.loops) not in (2, 3) or self.instruction.lanes != 1:
            return f"the loops of {self.instruction!r} must be (depth, columns) or (depth, rows, columns), on one lane"
        if self.instruction.dtypes[2] != self.sums:
            return f"its sums are {self.sums}, but those of {self.instruction!r} are {self.instruction.dtypes[2]}"
        if self.lane_steps != 1:
            return "lane_steps is for micro-kernels without an instruction"
        return None if self.code_bits is None else self._problem_with_blocks(self.instruction)

    def _problem_with_blocks(self, instruction: Intrinsic) -> str | None:
        data, codes, sums = instruction.dtypes
        if data is not DType.INT8 or codes.bytes != 1 or sums is not DType.INT32 or [*self.weights] != [codes]:
            return "one with code_bits must multiply int8 data by one type of byte, into int32"
        if self.depth not in (4, 8, 16, 32) or instruction.loops[-1] not in (4, 8, 16):
            return "one with code_bits must cover a depth of 4, 8, 16 or 32, and 4, 8 or 16 columns"
        return None

    @property
    def depth(self) -> int:
        """How many products a step adds to each sum."""
        return self.instruction.loops[0] if self.instruction else 1

    @property
    def rows(self) -> int:
        """How many rows one instruction covers."""
        return self.instruction.loops[1] if self.instruction and len(self.instruction.loops) == 3 else 1

    @property
    def factors(self) -> tuple[DType, DType]:
        """The types in which a step multiplies the data and the weights."""
        return self.instruction.dtypes[:2] if self.instruction else (self.sums, self.sums)

    def takes(self, data: DType, weights: DType, sums: DType) -> bool:
        """Whether it multiplies operands of these types into sums of this one."""
        return data in self.data and weights in self.weights and sums == self.sums
