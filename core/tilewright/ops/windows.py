"""What convolution and pooling share: layout strings, groups, and the geometry of a sliding window."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.errors import Error
from tilewright.ir import index
from tilewright.ir.compute import require, require_equal
from tilewright.ir.index import ZERO, Index, Size, as_index, as_size, ceil_div
from tilewright.ir.tensor import Check, Tensor
from tilewright.ops.movement import padded

T = TypeVar("T")
Ints = int | Sequence[int]
Padding = int | Sequence[int] | str
"""One width, one per axis, or all leading and then all trailing widths; or "VALID", "SAME" or "SAME_LOWER"."""


def default_layout(op: str, x: Tensor) -> str:
    if not 3 <= x.ndim <= 5:
        raise Error(f"{op}: the data must have a batch, channels and 1 to 3 spatial axes, got {list(x.shape)}")
    return "NC" + "DHW"[5 - x.ndim :]


def spatial_letters(layout: str) -> str:
    """Every capital but N and C. Strides and the like follow this order, which is alphabetical: D, H, W."""
    return "".join(sorted(letter for letter in set(layout) - set("NC") if letter.isupper()))


def sizes_by_letter(op: str, tensor: Tensor, layout: str, letters: str) -> dict[str, Size]:
    if len(layout) != tensor.ndim or sorted(layout) != sorted(set(letters)):
        raise Error(f"{op}: the layout '{layout}' must name each axis of {list(tensor.shape)} once, from '{letters}'")
    return dict(zip(layout, tensor.shape, strict=True))


def arrange(layout: str, by_letter: Mapping[str, T]) -> list[T]:
    return [by_letter[letter] for letter in layout]


@dataclass(frozen=True)
class WindowAxis:
    """A window's path along one spatial axis."""

    letter: str
    size: Size
    window: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    outputs: Size
    check: Check

    def position(self, output: Index, tap: Index) -> Index:
        """Where a tap falls in the padded input."""
        return output * self.stride + tap * self.dilation

    @functools.cached_property
    def overhang(self) -> Size:
        """How far past the input the last window may reach."""
        reach = (as_index(self.outputs) - 1) * self.stride + (as_index(self.window) - 1) * self.dilation + 1
        past = reach - self.before - self.size
        return max(past.const, 0) if not past.terms else as_size(index.maximum(past, 0))


def window_axes(
    op: str,
    sizes: Mapping[str, Size],
    window: Sequence[Size],
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    *,
    ceil_mode: bool = False,
) -> list[WindowAxis]:
    letters = spatial_letters("".join(sizes))
    rank = len(letters)
    strides = per_axis(op, "stride", stride, rank, 1)
    dilations = per_axis(op, "dilation", dilation, rank, 1)
    if isinstance(padding, str) and padding not in ("VALID", "SAME", "SAME_LOWER"):
        raise Error(f"{op}: padding must be numbers, 'VALID', 'SAME' or 'SAME_LOWER', got '{padding}'")
    widths = pad_widths(op, 0 if isinstance(padding, str) else padding, rank)
    same = padding if padding in ("SAME", "SAME_LOWER") else ""
    axes = []
    for n, letter in enumerate(letters):
        is_static = type(sizes[letter]) is int and type(window[n]) is int
        path = sizes[letter], window[n], strides[n], dilations[n], *widths[n]
        axes.append((_static_axis if is_static else _axis)(op, letter, *path, same, ceil_mode))
    return axes


def _axis(
    op: str,
    letter: str,
    extent: Size,
    window: Size,
    stride: int,
    dilation: int,
    before: Size,
    after: Size,
    same: object,
    ceil_mode: bool,
) -> WindowAxis:
    size = as_index(extent)
    reach = (as_index(window) - 1) * dilation + 1
    if same:
        outputs = ceil_div(size, stride)
        total = index.maximum((as_index(outputs) - 1) * stride + reach - size, 0)
        before = as_size((total + (same == "SAME_LOWER")) // 2)
        after = as_size(total - before)
    else:
        room = size + before + after - reach
        outputs = as_size(room // stride + 1)
        if ceil_mode:  # A window that would start in the trailing padding is left out.
            outputs = as_size(index.minimum(ceil_div(room, stride) + 1, ceil_div(size + before, stride)))
    padded_size = size + before + after
    message = f"{op}: a window that spans {reach} does not fit axis {letter}, which has {padded_size} with padding"
    check = require((as_index(outputs) > 0) & (reach > 0), message)
    return WindowAxis(letter, extent, window, stride, dilation, before, after, outputs, check)


_static_axis = functools.lru_cache(maxsize=256)(_axis)
"""Each template asks again. A symbolic size is not kept, since it may hold a model's tensors."""


def per_axis(op: str, name: str, value: Ints, rank: int, least: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(values) != rank or not all(hasattr(item, "__index__") and item >= least for item in values):
        raise Error(f"{op}: {name} must be an integer of at least {least}, or one per spatial axis, got {value!r}")
    return tuple(map(int, values))


def pad_widths(op: str, padding: Ints, rank: int) -> list[tuple[int, int]]:
    """The cells before and after each spatial axis."""
    has_both = isinstance(padding, Sequence) and len(padding) == 2 * rank
    widths = per_axis(op, "padding", padding, 2 * rank if has_both else rank, 0)
    return [(widths[n], widths[n - rank]) for n in range(rank)]


def group_share(op: str, what: str, total: Size, groups: Size) -> tuple[Size, Check]:
    """How many of `total` each group has, and the check that none is left over."""
    if not isinstance(groups, Size) or as_index(groups).hi < 1:
        raise Error(f"{op}: a number of groups must be a positive integer, got {groups!r}")
    share = as_size(as_index(total) // groups)
    return share, require_equal(total, share * groups, f"{op}: {total} {what} do not divide into {groups} groups")


def group_of(position: Index, share: Size, groups: Size) -> Index:
    return ZERO if groups == 1 or share == 0 else position // share


def pad_for(x: Tensor, layout: str, axes: Sequence[WindowAxis], value: float, name: str) -> Tensor:
    """`x` with all the padding that the windows touch; `x` itself if there is none."""
    widths: dict[str, tuple[Size, Size]] = {axis.letter: (axis.before, axis.overhang) for axis in axes}
    if all(pair == (0, 0) for pair in widths.values()):
        return x
    return padded(x, [widths.get(letter, (0, 0)) for letter in layout], value, name)
