"""The lines of one function, and the values that have been given names in it."""

import contextlib
import itertools
import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tilewright.backends.gpu.c.dialect import Dialect
from tilewright.ir.dtype import DType

_SIMPLE = re.compile(r"\w+(\[\d+\])?(\.\w+)?|[\d.]+(e[-+]\d+)?f?")


class CValue(NamedTuple):
    dtype: DType
    parts: tuple[str, ...]
    """One expression, or one for each lane."""
    width: int = 1
    """The number of lanes, if the one expression is a vector."""

    @property
    def is_scalar(self) -> bool:
        return len(self.parts) == self.width == 1


class Text:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.lines: list[str] = []
        self.known: dict[Hashable, CValue] = {}
        """Values that are in scope, and that nothing can change."""
        self._numbers = itertools.count()
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def name(self, hint: str) -> str:
        """A new identifier. The hint may come from a user's file, so only its letters and digits are kept."""
        return f"{'_'.join(re.findall('[a-z][a-z0-9]*', hint.lower()))[:24] or 'v'}_{next(self._numbers)}"

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._depth = self._depth + 1
        count = len(self.known)
        yield
        self._depth -= 1
        while len(self.known) > count:
            self.known.popitem()
        self.line("}")

    def let(self, type_: str, text: str, hint: str = "v") -> str:
        """Give an expression a name, unless it is already cheap to repeat. Return the text to use for it."""
        return text if _SIMPLE.fullmatch(text) else self.copy(type_, text, hint)

    def copy(self, type_: str, text: str, hint: str = "v") -> str:
        """Declare a constant that holds an expression's value, and return its name."""
        self.line(f"const {type_} {(name := self.name(hint))} = {text};")
        return name

    def named(self, value: CValue) -> CValue:
        """The value with each of its expressions given a name, as by `let`."""
        type_ = self.dialect.type(value.dtype, value.width)
        return value._replace(parts=tuple(self.let(type_, part) for part in value.parts))

    def lanes(self, value: CValue, count: int) -> list[str]:
        """An expression for each lane."""
        if len(value.parts) == count and value.width == 1:
            return list(value.parts)
        (text,) = self.named(value).parts
        return [text if value.is_scalar else self.dialect.lane(text, n) for n in range(count)]

    def packed(self, value: CValue, width: int) -> str:
        """One expression for all the lanes."""
        if value.width == width and len(value.parts) == 1:
            return value.parts[0]
        repeats = value.is_scalar and self.dialect.vector_arithmetic
        return self.dialect.vector(value.dtype, width, value.parts if repeats else self.lanes(value, width))
