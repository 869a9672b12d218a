"""Products of bytes, summed exactly in 32 bits by an instruction that takes a word of data and a vector of weights.

    copy the data, if it must be padded, widened or given the other sign
    for each task, in parallel:          a block of row tiles by a block of panels
        for each panel, and each tile:
            for each word of the depth:  `vectors` loads of weights, `rows` broadcasts of data
                registers += data * weights
            output = epilogue(registers)

`vpdpbusd` takes one signed operand and one unsigned. Data of the weights' own sign is moved by 128, and 128 times
each column's sum of weights makes up for it.
"""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.backends.cpu.templates.product import MOST_ROWS, broadcast_cycles
from tilewright.backends.cpu.templates.tiles import TASKS_PER_THREAD
from tilewright.backends.nests import expand, has_block, inline, is_packed
from tilewright.backends.sizes import even_tile, round_up
from tilewright.backends.workloads import FEW_CHANNELS, channels_last, require_static_groups
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import ravel, unravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Size, ceil_div, volume
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ops.convolution import Convolution
from tilewright.ops.quantisation import BYTES
from tilewright.ops.windows import arrange, pad_for
from tilewright.schedule import Schedule

_OPEN_ROWS = 128
"""The least to plan for when the number of rows is symbolic."""
_OWN_ROWS = 64
"""The fewest for which it pays a thread to read all the weights."""

_Place = Sequence[Index]


@dataclass(frozen=True)
class _Operands:
    """A convolution with channels last, of which a dense layer is the case with no window."""

    pixels: Sequence[Size]
    groups: int
    filters: Size
    """In each group, as are the channels."""
    channels: Size
    window: Sequence[Size]
    places: Sequence[Size]
    """The shape of the data without its channels, padding included."""
    lies_ready: bool
    """Whether the data has its channels last, and needs no padding."""
    place: Callable[[Index, _Place], _Place]
    """Given a pixel and a tap."""
    data: Callable[[_Place, Index], Expr]
    weight: Callable[[Index, _Place, Index], Expr]
    """Given a filter, a tap and a channel."""

    @property
    def rows(self) -> int:
        rows = volume(self.pixels)
        return rows if isinstance(rows, int) else max(typical(rows, 1), _OPEN_ROWS)


class _Int8(Template, target="cpu", name="int8"):
    multiplies_bytes = True

    @abc.abstractmethod
    def operands(self, work: Workload) -> _Operands: ...

    def check(self, work: Workload) -> None:
        if any(x.dtype not in BYTES for x in work.inputs) or work.attrs["out_dtype"] is not DType.INT32:
            raise Decline("it takes only int8 and uint8 operands, and an int32 result")
        if not _instructions(work):
            raise Decline("the processor has no instruction for it")
        if any(0 in x.shape for x in work.inputs) or work.constant[0]:
            raise Decline("an operand is empty, or the data is constant")

    def estimate(self, work: Workload) -> float:
        """Against floats, `vpdpbusd` does four times the work. `pmaddwd` does twice, and needs an addition."""
        return 0.25 if next(iter(_instructions(work).values())).dtypes[0] in BYTES else 0.65

    def knobs(self, work: Workload) -> Knobs:
        p, instructions, target = self.operands(work), _instructions(work), work.target
        name, instruction = next(iter(instructions.items()))
        depth, lanes = instruction.loops
        rows, vectors = _register_tile(p, instruction, target.vector_registers)
        tiles, panels = math.ceil(p.rows / rows), math.ceil(typical(p.filters) / (vectors * lanes))
        wanted, level2 = TASKS_PER_THREAD * target.threads, target.cache_bytes[1]
        channel_bytes = typical(p.channels) * 4 // depth
        weight_bytes = panels * vectors * lanes * typical(volume(p.window)) * channel_bytes
        # Weights that stay in level 2 let each row tile cross all the panels, so data and results pass by only once.
        resident = weight_bytes <= level2 // 4 and tiles >= 8 * wanted
        most_tiles = min(level2 // 4 // (rows * channel_bytes), tiles * panels * p.groups // wanted)
        # A thread that has rows of its own leaves its results in the cache from which the next kernel reads them.
        most_tiles = min(most_tiles, max(math.ceil(tiles / target.threads), math.ceil(_OWN_ROWS / rows)))
        return {
            "instruction": Choice(*instructions, default=name),
            "rows": Choice(*range(1, MOST_ROWS + 1), default=rows),
            "vectors": Choice(1, 2, 3, 4, default=vectors),
            "row_tiles": Choice(1, 2, 4, 8, 16, default=1 if resident else even_tile(tiles, max(most_tiles, 1))),
            "panels": Choice(1, 2, 4, 16, default=panels if resident else 1),
            "prefetch": Choice(False, True, default=not resident and tiles > 1),
        }

    def compute(self, work: Workload, config: Config) -> Tensor:
        p, instruction = self.operands(work), _instructions(work)[config["instruction"]]
        (depth, lanes), (left, right, _) = instruction.loops, instruction.dtypes
        width, words, source = config["vectors"] * lanes, ceil_div(p.channels, depth), work.inputs[0].dtype
        shift = 0
        if left in BYTES and left is not source:
            shift = 128 if source.is_signed else -128

        def pack(group: Index, panel: Index, *at: Index) -> Expr:
            *taps, word, place, k = at
            column, channel = panel * width + place, word * depth + k
            weight = p.weight(group * p.filters + column, taps, channel).astype(right)
            return expr.where((column < p.filters) & (channel < p.channels), weight, 0)

        shape = [p.groups, ceil_div(p.filters, width), *p.window, words, width, depth]
        packed = compute(shape, pack, name="int8.packed", in_bounds=True)

        def prepare(*at: Index) -> Expr:
            value = expr.where(at[-1] < p.channels, p.data(at[:-2], at[-2] * p.channels + at[-1]), 0)
            return (value.astype(DType.UINT8) ^ 128 if shift else value).astype(left)

        copy = None
        if not p.lies_ready or left is not source or words * depth != p.channels:
            copy = compute([*p.places, p.groups, words * depth], prepare, name="int8.data", in_bounds=True)
        taps = [reduction.reduce_axis(size, "tap") for size in p.window]
        word, k = reduction.reduce_axis(words, "word"), reduction.reduce_axis(depth, "k")

        def weight(group: Index, column: Index) -> Expr:
            return packed[group, column // width, *taps, word, column % width, k].astype(DType.INT32)

        def accumulate(group: Index, row: Index, column: Index) -> Expr:
            place, channel = p.place(row, taps), word * depth + k
            data = copy[*place, group, channel] if copy else p.data(place, group * p.channels + channel)
            return reduction.sum(data.astype(DType.INT32) * weight(group, column), over=[*taps, word, k])

        def excess(group: Index, column: Index) -> Expr:
            return reduction.sum(weight(group, column) * shift, over=[*taps, word, k])

        # Whole blocks of panels, so that no guard cuts through a vector. Panels past the last are never computed.
        shape = [p.groups, volume(p.pixels), round_up(p.filters, width * config["panels"])]
        acc = compute(shape, accumulate, name="int8.acc", in_bounds=True)
        # The epilogue reads a copy of the registers, and so can be a loop.
        sums = compute(shape, lambda *at: acc[at], name="int8.sums", in_bounds=True)
        extra = compute([p.groups, p.filters], excess, name="int8.excess", in_bounds=True) if shift else None

        def unpack(*at: Index) -> Expr:
            group = at[-1] // p.filters if p.groups > 1 else 0
            column = at[-1] - group * p.filters
            total = sums[group, ravel(at[:-1], p.pixels), column]
            return total - extra[group, column] if extra else total

        return compute([*p.pixels, p.groups * p.filters], unpack, name="int8", in_bounds=True)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        p, instruction = self.operands(work), _instructions(work)[config["instruction"]]
        lanes = instruction.loops[1]
        *rows, column = s.loops(s.output)
        *groups, column = s.split(column, [None, typical(p.filters)]) if p.groups > 1 else [column]
        row_block, tile, row = s.split(s.fuse(*rows), [None, config["row_tiles"], config["rows"]])
        column_block, panel, vector, lane = s.split(column, [None, config["panels"], config["vectors"], lanes])
        s.reorder(row_block, *groups, column_block, panel, tile, row, vector, lane)
        task = s.fuse(row_block, *groups, column_block)
        s.parallel(task)
        expand(s, vector, lane)

        _, row, column = s.compute_at("int8.sums", tile)
        expand(s, row, *s.split(column, [None, lanes]))

        group, row, column, *depth, k = s.compute_at("int8.acc", tile)
        vector, lane = s.split(column, [None, lanes])
        s.reorder(group, *depth, row, vector, k, lane)
        s.unroll(row)
        s.unroll(vector)
        s.tensorize(k, instruction)
        if config["prefetch"] and is_packed(s, "int8.packed"):
            s.prefetch("int8.packed", task if config["panels"] == 1 else panel, spread=depth[-1], level=2)

        inline(s, "int8.pad")
        if has_block(s, "int8.data") and isinstance(p.channels, int) and p.channels < FEW_CHANNELS:
            *places, _, channel = s.loops("int8.data")
            s.parallel(s.fuse(*places[:-1] or places))
            s.unroll(channel)


class Conv(_Int8):
    """Channels last, packed weights, and register tiles of pixels by filters."""

    def check(self, work: Workload) -> None:
        super().check(work)
        require_static_groups(Convolution(work.inputs, work.attrs))

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return channels_last(work)

    def operands(self, work: Workload) -> _Operands:
        c = Convolution(work.inputs, work.attrs)
        x, pixels = pad_for(c.x, c.layout, c.axes, 0, "int8.pad"), [c.batch, *(axis.outputs for axis in c.axes)]

        def place(pixel: Index, taps: _Place) -> _Place:
            image, *outputs = unravel(pixel, pixels)
            return [image, *(axis.position(*at) for axis, *at in zip(c.axes, outputs, taps, strict=True))]

        def data(at: _Place, channel: Index) -> Expr:
            return x[arrange(c.layout, dict(zip(f"N{c.spatial}C", [*at, channel], strict=True)))]

        places = arrange(f"N{c.spatial}", dict(zip(c.layout, x.shape, strict=True)))
        window, lies_ready = [axis.window for axis in c.axes], x is c.x and c.layout[-1] == "C"
        return _Operands(
            pixels, c.groups, c.group_filters, c.group_channels, window, places, lies_ready, place, data, c.weight
        )


class Dense(_Int8, op="dense"):
    """Weights packed into panels, and register tiles of rows by columns."""

    def operands(self, work: Workload) -> _Operands:
        x, w = work.inputs
        rows = x.shape[:-1]
        return _Operands(
            pixels=rows,
            groups=1,
            filters=w.shape[0],
            channels=w.shape[1],
            window=[],
            places=[volume(rows)],
            lies_ready=True,
            place=lambda row, _: [row],
            data=lambda at, k: x[*unravel(at[0], rows), k],
            weight=lambda column, _, k: w[column, k],
        )


def _instructions(work: Workload) -> dict[str, Intrinsic]:
    """Those of one row by a vector of columns that can hold the weights, fastest first."""
    suitable = (each for each in work.target.intrinsics if each.dtypes[1] in (work.inputs[1].dtype, DType.INT16))
    return {each.name.partition(".")[0]: each for each in suitable if len(each.loops) == 2}


def _register_tile(p: _Operands, instruction: Intrinsic, registers: int) -> tuple[int, int]:
    """The rows and the vectors that take least time."""
    spare = 1 if instruction.dtypes[0] in BYTES else 2  # For the data, and for products that are added afterwards.

    def cycles(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        full, rest = divmod(p.rows, rows)
        each = full * broadcast_cycles(rows, vectors) + (broadcast_cycles(rest, vectors) if rest else 0)
        return math.ceil(typical(p.filters) / (vectors * instruction.loops[1])) * each

    tiles = [(rows, vectors) for vectors in range(1, 9) for rows in range(1, MOST_ROWS + 1)]
    return min((tile for tile in tiles if (tile[0] + 1) * tile[1] + spare <= registers), key=cycles)
