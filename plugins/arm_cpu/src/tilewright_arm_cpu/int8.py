"""Products of bytes, summed exactly in 32 bits by whichever instruction is the processor's best.

    for each task, in parallel:          a block of row tiles by a block of panels
        pack the rows:                   (tile, step of the depth, operand in the tile, its bytes)
        for each panel, and each tile:
            for each step of the depth:  one load for each operand
                one instruction for each pair of a left operand and a right one
            output = epilogue(sums)

Both sides are padded with zeros to whole operands, so the sums have no tails.
"""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import tilewright as tw
from tilewright.plugin.cpu import TASKS_PER_THREAD
from tilewright.plugin.ir import Intrinsic, Size, ceil_div, ravel, typical, unravel, volume
from tilewright.plugin.templates import Convolution, Knobs, even_tile, expand, inline

_Axis = TypeVar("_Axis")
_Read = Callable[[tw.Index, Sequence[tw.Index], tw.Index], tw.Expr]
"""An element, given its row (or column), its tap and its channel."""


@dataclass(frozen=True)
class _Operands:
    shape: Sequence[Size]
    """The result's. Its last axis is the columns, and the others are the rows."""
    window: Sequence[Size]
    channels: Size
    left: _Read
    right: _Read


class _Int8(tw.Template, target="arm_cpu", name="int8"):
    multiplies_bytes = True

    @abc.abstractmethod
    def operands(self, work: tw.Workload) -> _Operands: ...

    def check(self, work: tw.Workload) -> None:
        if not _instructions(work):
            raise tw.Decline("it takes only int8 and uint8 operands, and an int32 result")
        if 0 in (*(p := self.operands(work)).shape, p.channels) or work.constant[0]:
            raise tw.Decline("the data is empty or constant")
        if 1 in (volume(p.shape[:-1]), p.shape[-1]):
            raise tw.Decline("it has a single row or column, and each instruction takes several")

    def estimate(self, work: tw.Workload) -> float:
        """Against floats. Plain NEON multiplies no more bytes at once, but loads fewer."""
        return {"smmla": 0.125, "sdot": 0.25, "neon": 0.9}[next(iter(_instructions(work)))]

    def knobs(self, work: tw.Workload) -> Knobs:
        p, names = self.operands(work), list(_instructions(work))
        # Beside 24 vectors of sums, only `sdot` has room for its operands.
        columns = 8 if work.target.vector_registers < 32 or names[0] != "sdot" else 12
        if columns == 12 and -typical(p.shape[-1]) % 12 > -typical(p.shape[-1]) % 8 + typical(p.shape[-1]) // 16:
            columns = 8
        rows = min(work.target.vector_registers // 4, 4 * math.ceil(typical(volume(p.shape[:-1])) / 4))
        tiles, panels = math.ceil(typical(volume(p.shape[:-1])) / rows), math.ceil(typical(p.shape[-1]) / columns)
        wanted, tile_bytes = TASKS_PER_THREAD * work.target.threads, rows * typical(volume([*p.window, p.channels]))
        row_tiles = even_tile(tiles, max(min(work.target.cache_bytes[1] // 4 // tile_bytes, tiles // wanted, 16), 1))
        return {
            "instruction": tw.Choice(*names, default=names[0]),
            "rows": tw.Choice(4, 8, 12, default=rows),
            "columns": tw.Choice(4, 8, 12, 16, default=columns),
            "row_tiles": tw.Choice(1, 2, 4, 16, default=row_tiles),
            "panels": tw.Choice(1, 4, 16, default=math.ceil(panels / math.ceil(wanted / tiles))),
        }

    def compute(self, work: tw.Workload, config: tw.Config) -> tw.Tensor:
        p, instruction = self.operands(work), _instructions(work)[config["instruction"]]
        (depth, side, _), rows = instruction.loops, volume(p.shape[:-1])
        steps = [*p.window, ceil_div(p.channels, depth)]

        def packed(name: str, read: _Read, size: Size, tile: int) -> Callable[..., tw.Expr]:
            """Places past the last row repeat it, and their sums are dropped."""

            def pack(number: tw.Index, *at: tw.Index) -> tw.Expr:
                *taps, step, operand = at[:-2]
                place, k = _as_stored(instruction, *at[-2:])
                channel = step * depth + k
                value = read(tw.minimum(number * tile + operand * side + place, size - 1), taps, channel)
                return tw.where(channel < p.channels, value, 0)

            shape = [ceil_div(size, tile), *steps, tile // side, *_as_stored(instruction, side, depth)]
            tensor = tw.compute(shape, pack, name=name, in_bounds=True)
            return lambda number, operand, place: tensor[number, *over, operand, *_as_stored(instruction, place, k)]

        over, k = [tw.reduce_axis(size, "step") for size in steps], tw.reduce_axis(depth, "k")
        height, width = config["rows"], config["columns"]
        left, right = packed("int8.rows", p.left, rows, height), packed("int8.packed", p.right, p.shape[-1], width)

        def accumulate(tile: tw.Index, panel: tw.Index, i: tw.Index, j: tw.Index, *at: tw.Index) -> tw.Expr:
            product = left(tile, i, at[0]).astype("int32") * right(panel, j, at[1]).astype("int32")
            return tw.sum(product, over=[*over, k])

        shape = [ceil_div(rows, height), ceil_div(p.shape[-1], width), height // side, width // side, side, side]
        acc = tw.compute(shape, accumulate, name="int8.acc", in_bounds=True)

        def unpack(*at: tw.Index) -> tw.Expr:
            row, column = ravel(at[:-1], p.shape[:-1]), at[-1]
            within = row % height // side, column % width // side, row % side, column % side
            return acc[row // height, column // width, *within]

        return tw.compute(p.shape, unpack, name="int8", in_bounds=True)

    def schedule(self, s: tw.Schedule, work: tw.Workload, config: tw.Config) -> None:
        instruction = _instructions(work)[config["instruction"]]
        *rows, column = s.loops(s.output)
        row_block, tile, row = s.split(s.fuse(*rows), [None, config["row_tiles"], config["rows"]])
        column_block, panel, vector, lane = s.split(column, [None, config["panels"], config["columns"] // 4, 4])
        s.reorder(row_block, column_block, panel, tile, row, vector, lane)
        task = s.fuse(row_block, column_block)
        s.parallel(task)
        expand(s, row, vector, lane)

        first, second, i, j, row, column, *steps, k = s.compute_at("int8.acc", tile)
        s.reorder(first, second, *steps, i, j, k, row, column)
        s.unroll(i)
        s.unroll(j)
        s.tensorize(k, instruction)

        *_, operand, outer, inner = s.compute_at("int8.rows", task)
        place, k = _as_stored(instruction, outer, inner)
        s.reorder(operand, place, k)
        expand(s, operand, place, k)
        inline(s, "conv.pad")


class Conv(_Int8, op="conv2d"):
    """Channels last. A task gathers its pixels' windows into rows, and multiplies them by the packed filters."""

    def layouts(self, work: tw.Workload) -> Mapping[str, str]:
        return {"layout": "NHWC", "out_layout": "NHWC"}

    def operands(self, work: tw.Workload) -> _Operands:
        c, (x, w) = Convolution(work.inputs, work.attrs), work.inputs
        pixels = [c.batch, *(axis.outputs for axis in c.axes)]

        def data(pixel: tw.Index, taps: Sequence[tw.Index], channel: tw.Index) -> tw.Expr:
            image, *outputs = unravel(pixel, pixels)
            return _narrow(c.data(image, outputs, taps, channel), x)

        def weight(filter_: tw.Index, taps: Sequence[tw.Index], channel: tw.Index) -> tw.Expr:
            return _narrow(c.weight(filter_, taps, channel), w)

        return _Operands([*pixels, c.filters], [axis.window for axis in c.axes], c.group_channels, data, weight)


class Dense(_Int8, op="dense"):
    """A task packs its rows, and multiplies them by the packed weights."""

    def operands(self, work: tw.Workload) -> _Operands:
        x, w = work.inputs
        rows = x.shape[:-1]
        return _Operands(
            [*rows, w.shape[0]], [], w.shape[1], lambda n, _, k: x[*unravel(n, rows), k], lambda n, _, k: w[n, k]
        )


def _instructions(work: tw.Workload) -> dict[str, Intrinsic]:
    dtypes = (*(x.dtype for x in work.inputs), work.attrs["out_dtype"])
    return {each.name.partition(".")[0]: each for each in work.target.intrinsics if each.dtypes == dtypes}


def _as_stored(instruction: Intrinsic, place: _Axis, k: _Axis) -> tuple[_Axis, _Axis]:
    """An operand's two axes in the order of memory. Given that order, it gives them back as (place, k)."""
    return (k, place) if instruction.name.startswith("neon") else (place, k)


def _narrow(widened: tw.Expr, source: tw.Tensor) -> tw.Expr:
    return widened.args[0] if widened.op == "cast" else widened.astype(source.dtype)
