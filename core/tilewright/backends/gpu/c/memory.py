"""C for reading and writing buffers of each kind: a thread's own arrays, textures, and all others."""

import math
from collections.abc import Iterable

from tilewright.backends.gpu.c.arithmetic import literal
from tilewright.backends.gpu.c.indices import CheckPrinter, IndexPrinter
from tilewright.backends.gpu.c.text import CValue, Text
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, is_checked
from tilewright.ir.kernel import Body, Buffer, Lane, local_offsets


class MemoryAccess:
    def __init__(self, text: Text, indices: IndexPrinter, body: Body) -> None:
        self.text = text
        self.indices = indices
        self.dialect = text.dialect
        self.names: dict[Buffer, str] = {}
        self._widths = {buffer: self._width(buffer, used) for buffer, used in local_offsets(body).items()}

    def _width(self, buffer: Buffer, offsets: Iterable[Index]) -> int:
        """The lanes in each element of a thread's array.

        With only fixed offsets it is of vectors, and stays in registers.
        """
        atoms = {atom for offset in offsets for atom, _ in offset.terms}
        if not atoms or not all(isinstance(atom, Lane) for atom in atoms):
            return 1
        width = int(max(atom.hi for atom in atoms)) + 1
        return width if self.dialect.has_vector(buffer.dtype, width) else 1

    def declare(self, buffer: Buffer) -> None:
        self.names[buffer] = self.text.name(buffer.name)
        width = self._widths[buffer]
        length = max(-(-buffer.size.const // width), 1)
        self.text.line(f"{self.dialect.type(buffer.dtype, width)} {self.names[buffer]}[{length}];")

    def width(self, access: Expr, lane: Lane | None) -> int:
        """How many lanes of an access one instruction can move.

        This is all of them, or 0 if they must go one by one.
        """
        buffer, *outer, offset = access.args
        if lane is None or lane not in access.uses:
            return 1
        width = lane.extent.const
        first = offset - lane.index
        if any(lane in index.uses for index in (*outer, first)):
            return 0
        if buffer.texture is not None:
            return width if width == 4 and offset is lane.index else 0
        if buffer.scope == "local":
            whole = self._widths[buffer] == width and first.const % width == 0 and 0 <= first.const < buffer.size.const
            return width if whole else 0
        return width if self.dialect.can_move(buffer, width, alignment(first)) else 0

    def read(self, access: Expr, width: int, check: CheckPrinter) -> str:
        """The text that reads `width` elements, starting at the one that `access` loads."""
        buffer = access.args[0]
        offset = access.args[-1]
        if buffer.texture is not None:
            texel = self._texel(access, check)
            if width == 4:
                return texel
            if not offset.terms:
                return self.dialect.lane(texel, offset.const % 4)
            which = self.indices.simple(offset, check)
            first, *others = (self.dialect.lane(texel, n) for n in range(4))
            return f"({''.join(f'{which} == {n} ? {part} : ' for n, part in enumerate(others, 1))}{first})"
        if buffer.scope == "local":
            return self._variable(buffer, offset, width, check) or literal(self.dialect, 0, buffer.dtype)
        value = self.dialect.load(buffer, self.names[buffer], self.indices.value(offset, check), width)
        return f"({value} != 0)" if buffer.dtype is DType.BOOL else value

    def write(self, access: Expr, width: int, value: str, check: CheckPrinter) -> str:
        """The statement that writes `width` elements, starting at the one that `access` loads."""
        buffer, *at = access.args
        if buffer.scope == "local":
            variable = self._variable(buffer, at[0], width, check)
            return f"{variable} = {value};" if variable else ";"
        places = [self.indices.value(index, check) for index in at]
        if buffer.texture is not None:
            assert width == 4
            return self.dialect.write_texel(self.names[buffer], places[0], places[1], value)
        return self.dialect.store(buffer, self.names[buffer], places[0], width, value)

    def _variable(self, buffer: Buffer, offset: Index, width: int, check: CheckPrinter) -> str | None:
        """An element of a thread's array.

        It is None for a fixed place outside the array, which only dead code asks for.
        """
        name = self.names[buffer]
        stored = self._widths[buffer]
        if offset.terms:
            return f"{name}[{self.indices.value(offset, check)}]"
        if not 0 <= offset.const < buffer.size.const:
            return None
        whole = f"{name}[{offset.const // stored}]"
        return whole if width == stored else self.dialect.lane(whole, offset.const % stored)

    def _texel(self, access: Expr, check: CheckPrinter) -> str:
        key = buffer, row, column = access.args[:3]
        if (found := self.text.known.get(key)) is None:
            at = (self.indices.value(index, check) for index in (row, column))
            found = self.text.named(CValue(DType.FLOAT32, (self.dialect.read_texel(self.names[buffer], *at),), 4))
            if not is_checked(row) and not is_checked(column):
                self.text.known[key] = found
        return found.parts[0]


def alignment(offset: Index) -> int:
    """A number that the offset is always a multiple of."""
    return math.gcd(offset.stride, offset.const, 1 << 10)
