"""A depthwise convolution with its 1x1 neighbours, a band of rows at a time, so that their wide maps stay in cache.

for each band of output rows, in parallel:
    expand the band's input rows, with those of its halo      if a 1x1 comes first
    for each row:
        the depthwise convolution of that row
        project it                                            if a 1x1 comes last
"""

import math

from tilewright.backends.cpu.templates import stencil
from tilewright.backends.cpu.templates.product import Product, pack_panels
from tilewright.backends.cpu.templates.tiles import lanes_for
from tilewright.backends.nests import expand
from tilewright.backends.sizes import even_tile
from tilewright.backends.workloads import is_pointwise
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Loop
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule
from tilewright.target import Target

_CONVOLUTIONS = ("conv2d", "depthwise_conv2d")


class Bands(Template, op="conv_chain", target="cpu", name="bands"):
    """The 1x1 convolution before the depthwise one is repeated for the rows that two bands share."""

    def check(self, work: Workload) -> None:
        links, target = _links(work), work.target
        if [*links] not in (["expand", "depthwise"], ["depthwise", "project"], ["expand", "depthwise", "project"]):
            raise Decline("it takes one depthwise convolution, and 1x1 ones beside it")
        for role, c in links.items():
            if not (c.group_filters == 1 if role == "depthwise" else is_pointwise(c)) or not c.x.dtype.is_float:
                raise Decline("it takes only floats, a multiplier of 1, and 1x1 neighbours with no stride or padding")
            if not all(isinstance(size, int) and size > 1 for size in (*c.x.shape[1:], *c.shape[1:])):
                raise Decline("the maps must be static, and have several rows, columns and channels")
        if target.precision != "float32":
            raise Decline("the constants between the convolutions would be rounded to halves")
        c, level2 = links["depthwise"], target.cache_bytes[1]
        if any(typical(volume(link.w.shape)) * c.dtype.bytes > level2 // 8 for link in links.values()):
            raise Decline("the weights, which every row reads, are too large")
        down, band = c.axes[0], _band(links, target)
        shared = ((typical(down.window) - 1) * down.dilation + 1 - down.stride) / (band * down.stride)
        if "expand" in links and shared * typical(links["expand"].group_channels) > target.vector_bytes // 4:
            raise Decline("the rows that bands share would cost more than the cache saves")

    def knobs(self, work: Workload) -> Knobs:
        links = _links(work)
        knobs = {"band": Choice(1, 2, 4, 8, default=_band(links, work.target))}
        for role, c in links.items():
            if role == "depthwise":
                knobs |= stencil.knobs(c.axes[1].outputs)
            else:
                own = Product(c.shape[2], c.filters, c.group_channels, c.group_channels, 1, c.dtype, work.target)
                knobs |= {f"{role}_{name}": knob for name, knob in own.knobs().items() if name in ("rows", "vectors")}
        return knobs

    def compute(self, work: Workload, config: Config) -> Tensor:
        values, roles = list(work.inputs), iter(_links(work))
        for number, step in enumerate(work.attrs["steps"]):
            if step.op in _CONVOLUTIONS:
                (x, w), role = step.inputs(values), next(roles)
                x = compute(x.shape, lambda *at, x=x: x[at], name=f"{role}.input", in_bounds=True) if number else x
                values.append(_sums(Convolution((x, w), step.attrs), role, config, work.target))
            else:
                values.append(step.apply(values))
        return values[-1]

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        links = _links(work)
        stages = {f"{role}.{part}" for role in links for part in ("input", "acc")}
        last = s.blocks.index(s.block(f"{[*links][-1]}.acc"))
        for block in reversed(s.blocks[:last]):
            if block.name not in stages and block.reducer is None:
                s.compute_inline(block)
        image, height, *loops = s.loops(s.output)
        band, row = s.split(height, [None, config["band"]])
        task = s.fuse(image, band)
        s.parallel(task)
        for role, c in reversed(links.items()):
            lanes = lanes_for(c.filters, c.dtype, work.target)
            *_, column, channel = loops
            if role == "depthwise":
                _, vector = stencil.strips(s, config, column, channel, lanes)
                stencil.sum_strips(s, config, "depthwise.acc", vector)
            else:
                _products(s, config, role, column, channel, lanes)
            if role != next(iter(links)):
                loops = s.compute_at(f"{role}.input", task if role == "depthwise" else row)


def _links(work: Workload) -> dict[str, Convolution]:
    """The convolutions by role, in order."""
    values, links = list(work.inputs), dict[str, Convolution]()
    for step in work.attrs["steps"]:
        if step.op in _CONVOLUTIONS:
            pointwise_role = "project" if links else "expand"
            role = "depthwise" if step.op == "depthwise_conv2d" else pointwise_role
            links[role if role not in links else "another"] = Convolution(step.inputs(values), step.attrs)
        values.append(step.result)
    return links


def _band(links: dict[str, Convolution], target: Target) -> int:
    """As many rows as leave the expanded ones in half of level 2, in bands that the threads can share evenly."""
    c = links["depthwise"]
    if "expand" not in links:
        return 1
    rows, row_bytes = typical(c.shape[1]), typical(volume(c.x.shape[2:])) * c.dtype.bytes
    most = max((target.cache_bytes[1] // 2 // row_bytes - typical(c.axes[0].window)) // c.axes[0].stride + 1, 1)
    each = math.ceil(target.threads / typical(c.batch, 1))
    return even_tile(rows, math.ceil(rows / (math.ceil(rows / most / each) * each)))


def _sums(c: Convolution, role: str, config: Config, target: Target) -> Tensor:
    width = lanes_for(c.filters, c.dtype, target) * config.get(f"{role}_vectors", 1)
    depth = [*(axis.window for axis in c.axes), c.group_channels]
    packed = pack_panels(f"{role}.packed", 1, depth, c.filters, width, lambda _, at, o: c.weight(o, at[:2], at[2]))
    is_depthwise = role == "depthwise"
    taps = c.taps() if is_depthwise else [ZERO, ZERO]
    channel = ZERO if is_depthwise else reduction.reduce_axis(c.group_channels, "kc")

    def accumulate(image: Index, row: Index, column: Index, filter_: Index) -> Expr:
        data = c.data(image, [row, column], taps, filter_ if is_depthwise else channel)
        weight = packed[0, filter_ // width, *taps, channel, filter_ % width]
        return reduction.sum(data * weight, over=taps if is_depthwise else channel)

    columns = c.filters if is_depthwise else packed.shape[1] * width  # So that the sums have no masks.
    acc = compute([*c.shape[:-1], columns], accumulate, name=f"{role}.acc", in_bounds=True)
    return compute(c.shape, lambda *at: acc[at], name=role, in_bounds=True)


def _products(s: Schedule, config: Config, role: str, column: Loop, filter_: Loop, lanes: int) -> None:
    _, column = s.split(column, [None, config[f"{role}_rows"]])
    panel, vector, lane = s.split(filter_, [None, config[f"{role}_vectors"], lanes])
    s.reorder(panel, column)
    expand(s, column, vector, lane)
    *_, column, filter_, depth = s.compute_at(f"{role}.acc", panel)
    vector, lane = s.split(filter_, [None, lanes])
    s.reorder(depth, column, vector, lane)
    expand(s, column, vector, lane)
