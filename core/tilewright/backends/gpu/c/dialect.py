"""What differs from one C-like language to the next. Every argument and result is text, unless it is annotated."""

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from tilewright.backends.gpu.c.loops import LoopFacts
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.kernel import Buffer, FlatKernel, Grid


class Dialect(abc.ABC):
    """A language of the C family. The abstract methods are enough for one thread of scalar code.

    The other methods are needed only for what the target promises. A `width` is a number of lanes, and 1 for a scalar.
    """

    types: ClassVar[Mapping[DType, str]]
    """The name of each type but the 16-bit floats."""
    half: ClassVar[DType] = DType.UINT16
    """How a variable holds a float16: as its bits, or as a float32, which `load` and `store` must then convert."""
    vector_arithmetic: ClassVar[bool] = False
    """Whether operators and functions take vectors of floats. If not, vectors are only loaded and stored."""

    def type(self, dtype: DType, width: int = 1) -> str:
        held = {DType.FLOAT16: self.half, DType.BFLOAT16: DType.UINT16}.get(dtype, dtype)
        return self.types[held] if width == 1 else self.vector_type(held, width)

    @abc.abstractmethod
    def header(self, kernel: FlatKernel, parameters: Sequence[str]) -> str:
        """All that comes before the kernel's opening brace."""

    @abc.abstractmethod
    def parameter(self, buffer: Buffer, name: str, is_written: bool) -> str:
        """The declaration of a buffer as a parameter. A buffer of booleans has a byte for each, and any but 0 is true.

        Where there are threads, a buffer that `is_written` must not be `restrict`. Other threads reach it by their own
        pointers, and the compiler could move a read of it across a barrier.
        """

    @abc.abstractmethod
    def report(self, status: str, code: str) -> str:
        """A statement that stores a code to the status word, only if that is still 0; among threads, atomically."""

    @abc.abstractmethod
    def bitcast(self, value: str, source: DType, result: DType) -> str: ...

    def function(self, op: str, dtype: DType) -> str:
        """The name of `abs`, `sqrt`, `floor`, `ceil`, `round`, `exp`, `log`, `tanh`, `erf` or `pow`, for floats."""
        return {"abs": "fabs", "round": "rint"}.get(op, op) + ("f" if dtype is DType.FLOAT32 else "")

    def float_literal(self, number: float, dtype: DType) -> str:
        """A finite number, as a double if `dtype` is float64 and otherwise as a float."""
        text = repr(float(number)) if dtype is DType.FLOAT64 else f"{np.float32(number)!s}f"
        return f"({text})" if text[0] == "-" else text

    def negated(self, value: str) -> str:
        """A float with the other sign."""
        return f"(-{value})"

    def rounded_product(self, a: str, b: str, dtype: DType) -> str:
        """A product of floats that must not merge into a multiply-add.

        It is put in a statement of its own, which is enough unless the compiler contracts across statements.
        """
        return f"({a} * {b})"

    def load(self, buffer: Buffer, name: str, offset: str, width: int) -> str:
        return f"{name}[{offset}]"

    def store(self, buffer: Buffer, name: str, offset: str, width: int, value: str) -> str:
        """The statement that stores a value at an offset in a buffer."""
        return f"{name}[{offset}] = {value};"

    def hints(self, loop: LoopFacts) -> Sequence[str]:
        """Lines to put just before a loop, such as pragmas."""
        return ()

    def position(self, axis: str, grid: Grid) -> str:
        """This thread's index on an axis. It is needed if the target has `thread_axes`."""
        raise self._lacks("position")

    def shared(self, buffer: Buffer, name: str) -> str:
        """The declaration of an array in shared memory, aligned to 16 bytes. It is needed if threads share memory."""
        raise self._lacks("shared")

    def barrier(self, is_global: bool) -> str:
        raise self._lacks("barrier")

    def has_vector(self, dtype: DType, width: int) -> bool:
        """Whether the language has such a vector. If so, define `vector_type`, `vector` and `lane`.

        `load` and `store` must then take that width too.
        """
        return False

    def vector_type(self, dtype: DType, width: int) -> str:
        raise self._lacks("vector_type")

    def vector(self, dtype: DType, width: int, parts: Sequence[str]) -> str:
        """A vector of these elements; or, where there is `vector_arithmetic`, of one repeated."""
        raise self._lacks("vector")

    def lane(self, vector: str, position: int) -> str:
        """An element of a vector, which may also be assigned to."""
        raise self._lacks("lane")

    def can_move(self, buffer: Buffer, width: int, alignment: int) -> bool:
        """Whether a vector can be loaded or stored at an offset that is a multiple of `alignment` elements."""
        return self.has_vector(buffer.dtype, width)

    def to_half(self, value: str) -> str:
        """The float16 that is nearest to a float. It is needed if the target `converts_float16`."""
        raise self._lacks("to_half")

    def from_half(self, value: str) -> str:
        """A float16 as a float. It is needed wherever `to_half` is."""
        raise self._lacks("from_half")

    def shuffle(self, value: str, lane: str, grid: Grid) -> str:
        """The value, of 32 or 64 bits, that another lane has. It is needed if the target has `subgroup_sizes`."""
        raise self._lacks("shuffle")

    def intrinsic(self, intrinsic: Intrinsic, sums: Sequence[str], operands: Sequence[str]) -> str:
        """A statement that adds products into the variables `sums`. It is needed if the target has `intrinsics`."""
        raise self._lacks("intrinsic")

    def word(self, buffer: Buffer, name: str, offset: str, alignment: int) -> str | None:
        """The load of one 32-bit word, if intrinsics take their operands as words and this offset allows it."""
        return None

    def operand(self, vector: str) -> str:
        """An intrinsic's operand, from a vector of its elements."""
        return vector

    def read_texel(self, name: str, row: str, column: str) -> str:
        """The four floats of a texel, which may be anything outside the image.

        It is needed if the target uses textures.
        """
        raise self._lacks("read_texel")

    def write_texel(self, name: str, row: str, column: str, value: str) -> str:
        raise self._lacks("write_texel")

    def _lacks(self, method: str) -> Error:
        return Error(f"the kernel needs {type(self).__name__}.{method}; define it, or have the target promise less")
