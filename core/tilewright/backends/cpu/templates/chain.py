"""A depthwise convolution with its 1x1 neighbours, a band of rows at a time, so that their wide maps stay in cache.

for each band of output rows, in parallel:
    expand the band's input rows, with those of its halo      if a 1x1 comes first
    for each row:
        the depthwise convolution of that row
        project it                                            if a 1x1 comes last
"""

import math
from dataclasses import replace

from tilewright.backends.cpu.templates import stencil
from tilewright.backends.cpu.templates.panels import pack_panels, panel_element
from tilewright.backends.cpu.templates.product import TiledProduct
from tilewright.backends.cpu.templates.tiles import has_many_threads, lanes_for
from tilewright.backends.nests import unroll_and_vectorize
from tilewright.backends.sizes import even_tile
from tilewright.backends.workloads import is_pointwise
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import reduction
from tilewright.ir.compute import compute
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import Loop
from tilewright.ops.convolution import Convolution
from tilewright.schedule import Schedule
from tilewright.target import Target

_CONVOLUTIONS = ("conv2d", "depthwise_conv2d")


class Bands(Template, op="conv_chain", target="cpu", name="bands"):
    """The 1x1 convolution before the depthwise one is repeated for the rows that two bands share."""

    def check(self, work: Workload) -> None:
        links = _links(work)
        target = work.target
        if [*links] not in (["expand", "depthwise"], ["depthwise", "project"], ["expand", "depthwise", "project"]):
            raise Decline("it takes one depthwise convolution, and 1x1 ones beside it")
        for role, c in links.items():
            if not (c.group_filters == 1 if role == "depthwise" else is_pointwise(c)) or not c.x.dtype.is_float:
                raise Decline("it takes only floats, a multiplier of 1, and 1x1 neighbours with no stride or padding")
            if not all(isinstance(size, int) and size > 1 for size in (*c.x.shape[1:], *c.shape[1:])):
                raise Decline("the maps must be static, and have several rows, columns and channels")
        if target.precision == "float16":
            raise Decline("the constants between the convolutions would be rounded to float16")
        c = links["depthwise"]
        l2_bytes = target.cache_bytes[1]
        if any(typical(volume(link.w.shape)) * c.dtype.bytes > l2_bytes // 8 for link in links.values()):
            raise Decline("the weights, which every row reads, are too large")
        down = c.axes[0]
        band = _band(links, target)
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
                own = _product(c, work.target).knobs()
                knobs |= {f"{role}_{name}": own[name] for name in ("rows", "vectors", "step") if name in own}
        return knobs

    def compute(self, work: Workload, config: Config) -> Stages:
        """The record has another for each convolution, under its role, with its `input`, its `sums` and its `patch`."""
        values = list(work.inputs)
        roles = iter(_links(work))
        links: dict[str, Stages] = {}
        for number, step in enumerate(work.attrs["steps"]):
            if step.op in _CONVOLUTIONS:
                role = next(roles)
                x, w = step.inputs(values)
                x = compute(x.shape, lambda *at, x=x: x[at], name=f"{role}.input", in_bounds=True) if number else x
                links[role] = _sums(Convolution((x, w), step.attrs), role, config, work.target).extended(input=x)
                values.append(links[role].result)
            else:
                values.append(step.apply(values))
        return Stages(values[-1], **links)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        links = _links(work)
        stages = {role: getattr(work.stages, role) for role in links}
        kept = [stage for own in stages.values() for stage in (own.input, own.patch)]
        last = s.blocks.index(s.block(stages[[*links][-1]].sums))
        for block in reversed(s.blocks[:last]):
            if not any(block.tensors[0] is stage for stage in kept) and block.reducer is None:
                s.compute_inline(block)
        image, height, *loops = s.loops(s.output)
        band, row = s.split(height, [None, config["band"]])
        task = s.fuse(image, band)
        s.parallel(task)
        for role, c in reversed(links.items()):
            *_, column, channel = loops
            if role == "depthwise":
                _, vector = stencil.strips(s, config, column, channel, lanes_for(c.filters, c.dtype, work.target))
                stencil.sum_strips(s, config, stages[role].sums, vector)
            else:
                _schedule_product(s, _product(c, work.target), _own(config, role), stages[role], column, channel)
            if role != next(iter(links)):
                loops = s.compute_at(stages[role].input, task if role == "depthwise" else row)


def _links(work: Workload) -> dict[str, Convolution]:
    """The convolutions by role, in order."""
    values = list(work.inputs)
    links: dict[str, Convolution] = {}
    for step in work.attrs["steps"]:
        if step.op in _CONVOLUTIONS:
            pointwise_role = "project" if links else "expand"
            role = "depthwise" if step.op == "depthwise_conv2d" else pointwise_role
            links[role if role not in links else "another"] = Convolution(step.inputs(values), step.attrs)
        values.append(step.result)
    return links


def _band(links: dict[str, Convolution], target: Target) -> int:
    """As many rows as leave the expanded ones in half of the L2 cache, in bands that the threads can share evenly."""
    c = links["depthwise"]
    if "expand" not in links:
        return 1
    rows = typical(c.shape[1])
    row_bytes = typical(volume(c.x.shape[2:])) * c.dtype.bytes
    most = max((target.cache_bytes[1] // 2 // row_bytes - typical(c.axes[0].window)) // c.axes[0].stride + 1, 1)
    each = math.ceil(target.threads / typical(c.batch, 1))
    return even_tile(rows, math.ceil(rows / (math.ceil(rows / most / each) * each)))


def _product(c: Convolution, target: Target) -> TiledProduct:
    """A 1x1 convolution of one row. One thread computes it, so its tiles need not go round many."""
    own = replace(target, threads=1) if has_many_threads(target) else target
    return TiledProduct(c.shape[2], c.filters, c.group_channels, c.group_channels, 1, c.dtype, own)


def _own(config: Config, role: str) -> Config:
    """The knobs of one of the 1x1 convolutions, by the names that the driver has for them."""
    return {name.removeprefix(f"{role}_"): value for name, value in config.items() if name.startswith(f"{role}_")}


def _sums(c: Convolution, role: str, config: Config, target: Target) -> Stages:
    own = _own(config, role)
    width = lanes_for(c.filters, c.dtype, target) * own.get("vectors", 1)
    depth = [*(axis.window for axis in c.axes), c.group_channels]
    packed = pack_panels(f"{role}.packed", 1, depth, c.filters, width, lambda _, at, o: c.weight(o, at[:2], at[2]))
    is_depthwise = role == "depthwise"
    taps = c.taps() if is_depthwise else [ZERO, ZERO]
    channel = ZERO if is_depthwise else reduction.reduce_axis(c.group_channels, "kc")

    def element(image: Index, row: Index, column: Index, channel: Index) -> Expr:
        return c.data(image, [row, column], taps, channel)

    data, patch = (element, None) if is_depthwise else _product(c, target).by_lane(own, c.x.shape, element)

    def accumulate(image: Index, row: Index, column: Index, filter_: Index) -> Expr:
        value = data(image, row, column, filter_ if is_depthwise else channel)
        weight = panel_element(packed, ZERO, [*taps, channel], filter_)
        return reduction.sum(value * weight, over=taps if is_depthwise else channel)

    columns = c.filters if is_depthwise else packed.shape[1] * width  # So that the sums have no masks.
    sums = compute([*c.shape[:-1], columns], accumulate, name=f"{role}.acc", in_bounds=True)
    return Stages(compute(c.shape, lambda *at: sums[at], name=role, in_bounds=True), sums=sums, patch=patch)


def _schedule_product(
    s: Schedule, product: TiledProduct, config: Config, stages: Stages, column: Loop, filter_: Loop
) -> None:
    """Compute a row of a 1x1 convolution in register tiles, given the loops of the stage that reads it."""
    _, column = s.split(column, [None, config["rows"]])
    panel, vector, lane = s.split(filter_, [None, config["vectors"], product.lanes])
    s.reorder(panel, column)
    unroll_and_vectorize(s, column, vector, lane)
    *_, column, filter_, depth = s.compute_at(stages.sums, panel)
    vector, lane = s.split(filter_, [None, product.lanes])
    s.reorder(depth, column, vector, lane)
    unroll_and_vectorize(s, column, vector, lane)
    product.schedule_steps(s, config, [depth], stages.patch)
