"""The converter for an LSTM with 8-bit weights, which quantises its input once and its hidden state at every step."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor
from tilewright.onnx.microsoft.integer_products import real_product
from tilewright.onnx.node import Node, converts
from tilewright.onnx.quantised import quantise_dynamically
from tilewright.onnx.recurrent import layer_options
from tilewright.ops.quantisation import BYTES
from tilewright.ops.recurrence import recur, unpacked


@converts("com.microsoft.DynamicQuantizeLSTM")
def _lstm(node: Node) -> tuple[Tensor | None, ...]:
    x = node[0]
    w = node[1]
    r = node[2]
    if (x.ndim, w.ndim, r.ndim) != (3, 3, 3) or x.dtype is not DType.FLOAT32 or r.dtype not in BYTES:
        raise Error(f"it takes float32 X (T, B, I), and 8-bit W (D, I, 4*H) and R (D, H, 4*H), got {x}, {w} and {r}")
    directions, inputs, columns = w.shape

    def by_column(position: int) -> Tensor:
        """A scale or a zero point as (D, 4*H). The node has one for each direction, or one for each column too."""
        parameter = node[position]
        if parameter.ndim not in (1, 2):
            raise Error(f"'{parameter.name}' must have the shape (D,) or (D, 4*H), not {list(parameter.shape)}")
        return ops.broadcast_to(ops.expand_dims(parameter, 1) if parameter.ndim == 1 else parameter, [1, columns])

    joined = ops.reshape(ops.transpose(w, [1, 0, 2]), [inputs, directions * columns])
    w_scale, w_zero = (ops.reshape(by_column(position), [directions * columns]) for position in (8, 9))
    products = real_product(quantise_dynamically(_steps_in_use(x, node.optional(4))), (joined, w_scale, w_zero), None)
    r = ops.transpose(r, [0, 2, 1])
    options = layer_options(node, "lstm", r)
    options.update(r_scale=by_column(10), r_zero=by_column(11))
    return tuple(unpacked(recur("lstm", products, [directions, columns], r, node.optional(3), **options), x))


def _steps_in_use(x: Tensor, lengths: Tensor | None) -> Tensor:
    """`x` with zeros for the steps past the longest sequence, which must not widen the range that is quantised."""
    if lengths is None:
        return x
    steps = ops.reshape(ops.arange(x.shape[0], dtype=lengths.dtype), [x.shape[0], 1, 1])
    return ops.where(ops.less(steps, ops.max(lengths)), x, 0)
