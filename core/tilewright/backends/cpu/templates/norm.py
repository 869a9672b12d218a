"""Group and instance norm, in two passes over the data: one for the statistics, and one for the result.

A plain sum of squares cancels when the mean is large. So the pixels are cut into short pieces, and each sums its
distances from its own first value, and their squares. The pieces' sums are then moved to the common mean.
"""

from collections.abc import Callable, Mapping

from tilewright.backends.cpu.templates.tiles import lanes_for
from tilewright.backends.nests import unroll_and_vectorize
from tilewright.backends.sizes import even_tile
from tilewright.dispatch.knobs import Choice, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Template, Workload
from tilewright.ir import expr, index, reduction
from tilewright.ir.compute import compute
from tilewright.ir.division import unravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, as_index, ceil_div, volume
from tilewright.ir.rewrite import typical
from tilewright.ops.normalisation import Grouping
from tilewright.schedule import Schedule


class Pieces(Template, op="group_norm", target="cpu", name="pieces"):
    """Channels last, with the statistics from one pass over pieces of the image."""

    def check(self, work: Workload) -> None:
        if 0 in work.inputs[0].shape:
            raise Decline("the input is empty")

    def layouts(self, work: Workload) -> Mapping[str, str]:
        return {"layout": f"N{Grouping(work.inputs[0], work.attrs).spatial}C"}

    def knobs(self, work: Workload) -> Knobs:
        channels = Grouping(work.inputs[0], work.attrs).channels
        needed = ceil_div(typical(channels), work.target.lanes(work.inputs[0].dtype.widened))
        return {"piece": Choice(16, 32, 64, default=32), "vectors": Choice(1, 2, 4, default=even_tile(needed, 4))}

    def compute(self, work: Workload, config: Config) -> Stages:
        g = Grouping(work.inputs[0], work.attrs)
        length = config["piece"]
        pixels = as_index(volume(g.sides))
        pieces = ceil_div(pixels, length)
        k = reduction.reduce_axis(length)

        def first(n: Index, piece: Index, c: Index) -> Expr:
            return g.data(n, c, unravel(piece * length, g.sides))

        def distances(n: Index, piece: Index, c: Index) -> tuple[Expr, ...]:
            pixel = piece * length + k
            d = expr.where(pixel < pixels, g.data(n, c, unravel(pixel, g.sides)) - first(n, piece, c), 0)
            return reduction.reduce(
                [d, d * d], over=k, identity=[0, 0], combine=lambda a, b: [a[0] + b[0], a[1] + b[1]]
            )

        sums, squares = compute([g.batch, pieces, g.channels], distances, name="norm.pieces", in_bounds=True)

        def average(name: str, term: Callable[[Index, Index, Index, Index], Expr]) -> Callable[[Index, Index], Expr]:
            """Over a channel's group, given what a piece of some number of pixels adds."""
            p = reduction.reduce_axis(pieces)
            member = reduction.reduce_axis(g.share)
            count = index.minimum(pixels - p * length, length)
            total = compute(
                [g.batch, g.channels],
                lambda n, c: reduction.sum(term(n, p, c, count), over=p),
                name=name,
                in_bounds=True,
            )
            if g.share == 1:
                return lambda n, c: total[n, c] / pixels

            def shared(n: Index, group: Index) -> Expr:
                return reduction.sum(total[n, group * g.share + member], over=member)

            groups = compute([g.batch, g.groups], shared, name=f"{name}.groups", in_bounds=True)
            return lambda n, c: groups[n, g.group_of(c)] / (pixels * g.share)

        def moved_squares(n: Index, piece: Index, c: Index, count: Index) -> Expr:
            shift = first(n, piece, c) - mean[n, c]
            return squares[n, piece, c] + shift * (sums[n, piece, c] * 2 + shift * count)

        level = average("norm.sum", lambda n, piece, c, count: first(n, piece, c) * count + sums[n, piece, c])
        mean = compute([g.batch, g.channels], level, name="norm.mean", in_bounds=True)
        variance = average("norm.squares", moved_squares)
        factor = compute(mean.shape, lambda n, c: g.factor(variance(n, c)), name="norm.factor", in_bounds=True)
        return Stages(g.result(lambda n, c: mean[n, c], lambda n, c: factor[n, c]), pieces=sums)

    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        """Schedule the pass over the pieces. The other stages are left to the rules."""
        block = s.block(work.stages.pieces)
        image, piece, channel, k = s.loops(block)
        lanes = lanes_for(channel.extent, block.tensors[0].dtype, work.target)
        chunk, vector, lane = s.split(channel, [None, config["vectors"], lanes])
        s.reorder(k, vector, lane)
        unroll_and_vectorize(s, vector, lane)
        s.parallel(s.fuse(image, piece))
        s.cache_write(block, at=chunk)
