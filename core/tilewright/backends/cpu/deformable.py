"""Turns a deformable convolution into a dense layer on its samples, which are taken a vector of channels at a time."""

from tilewright import ops
from tilewright.dispatch.rewrites import Match, Op, rewrite
from tilewright.graph.graph import call_of
from tilewright.ir.index import volume
from tilewright.ir.tensor import Tensor
from tilewright.ops.deformable import deformable_samples


@rewrite("multiply_samples", Op("deformable_conv2d", groups=1), target="cpu")
def multiply_samples(match: Match) -> Tensor | None:
    call = call_of(match.result)
    x, offset, w, *mask = call.inputs
    if not x.dtype == w.dtype == match.result.dtype == x.dtype.widened:
        return None
    options = {key: call.attrs[key] for key in ("stride", "padding", "dilation", "deformable_groups")}
    samples = deformable_samples(ops.transpose(x, [0, 2, 3, 1]), offset, *mask, window=w.shape[2:], **options)
    depth = volume(w.shape[1:])
    filters = ops.reshape(ops.transpose(w, [0, 2, 3, 1]), [w.shape[0], depth])
    return ops.transpose(ops.dense(ops.reshape(samples, [*samples.shape[:3], depth]), filters), [0, 3, 1, 2])
