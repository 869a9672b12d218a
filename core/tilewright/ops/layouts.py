"""Layout strings, such as NCHW16c, and moving a tensor from one to another.

A capital letter is an axis. A number and a small letter is the position within blocks of that size, and the capital
then counts the blocks.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.ir.compute import compute, require_equal
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, as_index, as_size
from tilewright.ir.operator import Role
from tilewright.ir.tensor import Check, Tensor
from tilewright.ops.definition import operator


@dataclass(frozen=True)
class Layout:
    text: str
    letters: str
    """One letter for each axis of the tensor."""
    blocks: dict[str, int]
    """The block size of each blocked axis, by its capital."""

    @staticmethod
    def parse(op: str, text: str) -> "Layout":
        parts = re.findall(r"([1-9][0-9]{0,8})([a-z])|([A-Z])", text) if isinstance(text, str) else []
        letters = "".join(small or capital for _, small, capital in parts)
        whole = parts and "".join(map("".join, parts)) == text
        if not whole or len(set(letters)) < len(letters) or not set(letters.upper()) <= set(letters):
            raise Error(
                f"{op}: {text!r} is not a layout; it names each axis once by a capital, and may give it a block, "
                "as in NCHW16c"
            )
        return Layout(text, letters, {small.upper(): int(size) for size, small, _ in parts if small})

    @property
    def plain(self) -> str:
        """The letters of the layout without its blocks."""
        return "".join(filter(str.isupper, self.letters))

    def totals(self, shape: Sequence[Size]) -> dict[str, Size]:
        """The whole size of each axis, by its capital."""
        return {a: size * self.blocks.get(a, 1) for a, size in zip(self.letters, shape, strict=True) if a.isupper()}

    def shape(self, totals: Mapping[str, Size]) -> list[Size]:
        """The shape of a tensor in this layout, given the whole size of each axis."""
        whole = {a: as_size(as_index(totals[a]) // self.blocks.get(a, 1)) for a in self.plain}
        return [whole[a] if a.isupper() else self.blocks[a.upper()] for a in self.letters]

    def join(self, at: Sequence[Index]) -> dict[str, Index]:
        """An element's position on each whole axis, given its indices in this layout."""
        here = dict(zip(self.letters, at, strict=True))
        return {a: here[a] * self.blocks.get(a, 1) + here.get(a.lower(), 0) for a in self.plain}

    def split(self, whole: Mapping[str, Index]) -> list[Index]:
        """An element's indices in this layout, given its position on each whole axis."""
        blocks = self.blocks
        return [
            whole[a] // blocks.get(a, 1) if a.isupper() else whole[a.upper()] % blocks[a.upper()] for a in self.letters
        ]

    def checks(self, op: str, x: Tensor) -> list[Check]:
        """The checks that the shape of `x` fits this layout."""
        message = f"{op}: the shape {list(x.shape)} is not in the layout {self.text}"
        if x.ndim != len(self.letters):
            raise Error(message)
        return [require_equal(x.shape[self.letters.index(a.lower())], size, message) for a, size in self.blocks.items()]


@operator(role=Role.CHANGES_LAYOUT)
def layout_transform(x: Tensor, source: str, destination: str) -> Tensor:
    """The same elements in another layout, such as from "NCHW16c" to "NHWC". A block must divide its axis."""
    op = "layout_transform"
    old, new = Layout.parse(op, source), Layout.parse(op, destination)
    if set(old.letters.upper()) != set(new.letters.upper()):
        raise Error(f"{op}: {source} and {destination} do not have the same axes")
    checks = old.checks(op, x)
    totals = old.totals(x.shape)
    for axis, block in new.blocks.items():
        message = f"{op}: a block of {block} does not divide axis {axis}, which has {totals[axis]}"
        checks.append(require_equal(as_index(totals[axis]) % block, 0, message))

    def element(*at: Index) -> Expr:
        return x[old.split(new.join(at))]

    return compute(new.shape(totals), element, name=op, axes=new.letters, checks=checks, in_bounds=True)
