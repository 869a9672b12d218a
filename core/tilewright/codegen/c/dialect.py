"""What differs from one C-like language to the next. Every argument and result is text, unless it is annotated."""

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tilewright.ir.dtype import DType
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.kernel import Buffer, FlatKernel, Grid


class Dialect(abc.ABC):
    """`width` is 1 for a scalar."""

    types: ClassVar[Mapping[DType, str]]
    """The name of each type but the 16-bit floats."""
    half: ClassVar[DType] = DType.FLOAT32
    """What a variable holds a float16 as: a float, which `load` and `store` convert, or like a bfloat16 its bits."""
    vector_arithmetic: ClassVar[bool] = False
    """Whether operators and functions take vectors of floats. If not, vectors are only loaded and stored."""

    def type(self, dtype: DType, width: int = 1) -> str:
        held = {DType.FLOAT16: self.half, DType.BFLOAT16: DType.UINT16}.get(dtype, dtype)
        return self.types[held] if width == 1 else self.vector_type(held, width)

    @abc.abstractmethod
    def header(self, kernel: FlatKernel, parameters: Sequence[str]) -> str:
        """All that comes before the kernel's opening brace."""

    @abc.abstractmethod
    def parameter(self, buffer: Buffer, name: str, is_written: bool) -> str: ...

    @abc.abstractmethod
    def shared(self, buffer: Buffer, name: str) -> str:
        """The declaration of an array in shared memory, aligned to 16 bytes."""

    @abc.abstractmethod
    def position(self, axis: str, grid: Grid) -> str:
        """This thread's index on an axis."""

    @abc.abstractmethod
    def barrier(self, is_global: bool) -> str: ...

    @abc.abstractmethod
    def report(self, status: str, code: str) -> str:
        """A statement that stores a code to the status word, atomically and only if that is still 0."""

    @abc.abstractmethod
    def has_vector(self, dtype: DType, width: int) -> bool: ...

    @abc.abstractmethod
    def vector_type(self, dtype: DType, width: int) -> str: ...

    @abc.abstractmethod
    def vector(self, dtype: DType, width: int, parts: Sequence[str]) -> str:
        """A vector of these elements; or, where there is `vector_arithmetic`, of one repeated."""

    @abc.abstractmethod
    def lane(self, vector: str, position: int) -> str:
        """An element of a vector, which may also be assigned to."""

    def can_move(self, buffer: Buffer, width: int, alignment: int) -> bool:
        """Whether a vector can be loaded or stored at an offset that is a multiple of `alignment` elements."""
        return self.has_vector(buffer.dtype, width)

    @abc.abstractmethod
    def load(self, buffer: Buffer, name: str, offset: str, width: int) -> str: ...

    @abc.abstractmethod
    def store(self, buffer: Buffer, name: str, offset: str, width: int, value: str) -> str:
        """A statement."""

    @abc.abstractmethod
    def function(self, op: str, dtype: DType) -> str:
        """The name of `abs`, `sqrt`, `floor`, `ceil`, `round`, `exp`, `log`, `tanh`, `erf` or `pow`, for floats."""

    @abc.abstractmethod
    def bitcast(self, value: str, source: DType, result: DType) -> str: ...

    @abc.abstractmethod
    def to_half(self, value: str) -> str:
        """The nearest float16 to a float."""

    def from_half(self, value: str) -> str:
        """Needed if `half` is not a float."""
        return value

    def shuffle(self, value: str, lane: str, grid: Grid) -> str:
        """Needed if the target has `subgroup_sizes`. The value has 32 or 64 bits."""
        raise NotImplementedError(f"{type(self).__name__} has no shuffle")

    def intrinsic(self, intrinsic: Intrinsic, sums: Sequence[str], operands: Sequence[str]) -> str:
        """Needed if the target has `intrinsics`. A statement that adds into the variables `sums`."""
        raise NotImplementedError(f"{type(self).__name__} has no {intrinsic!r}")

    def word(self, buffer: Buffer, name: str, offset: str, alignment: int) -> str | None:
        """If intrinsics take their operands as 32-bit words: the load of one, where that is possible."""
        return None

    def operand(self, vector: str) -> str:
        """An intrinsic's operand, from a vector of its elements."""
        return vector

    def read_texel(self, name: str, row: str, column: str) -> str:
        """Needed if the target uses textures. Four floats, which may be any if the place is outside the image."""
        raise NotImplementedError(f"{type(self).__name__} has no textures")

    def write_texel(self, name: str, row: str, column: str, value: str) -> str:
        raise NotImplementedError(f"{type(self).__name__} has no textures")
