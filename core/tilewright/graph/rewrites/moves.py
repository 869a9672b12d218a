"""Rewrites that save a copy: that of reshapes in a row, of a pad before a window, and of a choice of tables."""

from tilewright import ops
from tilewright.dispatch.rewrites import Const, Match, OneOf, Op, Value, rewrite
from tilewright.graph.graph import call_of
from tilewright.ir.index import volume
from tilewright.ir.tensor import Call, Tensor
from tilewright.ops.movement import transposed_order
from tilewright.ops.windows import default_layout, pad_widths, spatial_letters

_CONVOLUTIONS = [f"{kind}conv{rank}d" for kind in ("", "group_", "depthwise_") for rank in (1, 2, 3)]
_PAD = Op("pad", name="pad", shared=True, mode="constant")


@rewrite("merge_reshapes", Op("reshape", Op("reshape", Value("x"), shared=True)))
def merge_reshapes(match: Match) -> Tensor:
    x: Tensor = match["x"]
    shape = match.result.shape
    return x if x.shape == shape else call_of(match.result).apply([x], shape=shape)


@rewrite("merge_reshapes_around_cast", Op("reshape", Op("cast", Op("reshape", Value("x")), name="cast")))
def merge_reshapes_around_cast(match: Match) -> Tensor:
    converted = call_of(match["cast"]).apply([match["x"]])
    return converted if converted.shape == match.result.shape else ops.reshape(converted, match.result.shape)


@rewrite("take_before_choosing", Op("take", Op("where", Value("flag"), Const("a"), Const("b"), shared=True)))
def take_before_choosing(match: Match) -> Tensor | None:
    """Where one flag chooses between two tables, as for long and short rotary positions, only the rows are chosen."""
    take = call_of(match.result)
    table, *indices = take.inputs
    flag = match["flag"]
    if not isinstance(flag, Tensor) or volume(flag.shape) != 1 or {match["a"].shape, match["b"].shape} != {table.shape}:
        return None
    return ops.where(ops.reshape(flag, []), *(take.apply([match[name], *indices]) for name in "ab"))


@rewrite(
    "fold_pad",
    Op([*_CONVOLUTIONS, "max_pool", "avg_pool"], OneOf(_PAD, Op("transpose", _PAD, name="transpose", shared=True))),
)
def fold_pad(match: Match) -> Tensor | None:
    """The window reads the pad's input, and does the padding itself. There may be a transpose between the two."""
    window, padded = call_of(match.result), match["pad"]
    pad = call_of(padded)
    transpose = call_of(match["transpose"]) if "transpose" in match else None
    layout = window.attrs["layout"] or default_layout(window.op, padded)
    if not padded.dtype.is_float or not layout.isalpha():
        return None
    order = transposed_order(transpose.attrs["axes"], padded.ndim) if transpose else range(padded.ndim)
    widths = {letter: pad.attrs["widths"][axis] for letter, axis in zip(layout, order, strict=True)}
    added = [widths[letter][side] for side in (0, 1) for letter in spatial_letters(layout)]
    if not widths["N"] == widths["C"] == (0, 0) or not all(isinstance(width, int) and width >= 0 for width in added):
        return None
    attrs = _attributes_with_padding(window, added, pad.attrs["value"])
    if attrs is None:
        return None
    data = transpose.apply(pad.inputs) if transpose else pad.inputs[0]
    return window.apply([data, *window.inputs[1:]], **attrs)


@rewrite(
    "scatter_rows",
    Op("scatter_along_axis", Value("x"), Op("broadcast_to", Value("rows"), name="indices", shared=True), Value("new")),
)
def scatter_rows(match: Match) -> Tensor | None:
    """Indices that are the same all along each row pick whole rows, as PyTorch's `index_add` is exported."""
    x, rows, indices, updates = (match[name] for name in ("x", "rows", "indices", "new"))
    attrs = call_of(match.result).attrs
    is_a_column = rows.shape == (indices.shape[0], *[1] * (x.ndim - 1))
    if attrs["axis"] % x.ndim or not is_a_column or indices.shape[1:] != x.shape[1:]:
        return None
    return ops.scatter_nd(x, ops.reshape(rows, [rows.shape[0], 1]), updates, reduction=attrs["reduction"])


def _attributes_with_padding(window: Call, added: list[int], value: float) -> dict[str, object] | None:
    """The attributes that give a window these further cells of `value`, or None if it cannot pad that way."""
    padding = window.attrs["padding"]
    if padding in ("SAME", "SAME_LOWER") or window.attrs.get("ceil_mode"):
        return None
    pairs = pad_widths(window.op, 0 if padding == "VALID" else padding, len(added) // 2)
    own = [pair[side] for side in (0, 1) for pair in pairs]
    attrs: dict[str, object] = {"padding": [a + b for a, b in zip(own, added, strict=True)]}
    if window.op == "max_pool":
        return None if any(own) else attrs | {"fill": value}
    if value != 0:
        return None
    if window.op == "avg_pool":
        return None if any(own) and not window.attrs["count_include_pad"] else attrs | {"count_include_pad": True}
    return attrs
