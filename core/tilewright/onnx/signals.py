"""Converters for the operators of signal processing, and for the determinant."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size, volume
from tilewright.ir.tensor import Tensor
from tilewright.onnx.lists import read_integers, read_sizes
from tilewright.onnx.node import Node, converts
from tilewright.onnx.protos import TensorProto
from tilewright.onnx.tensors import dtype_of
from tilewright.ops.definition import normalise_axes
from tilewright.ops.elementwise import as_vector, converted
from tilewright.ops.fourier import frames
from tilewright.ops.mel import mel_weights


def _read_size(node: Node, name: str, position: int, default: Size | None = None) -> Size:
    """Read an input that is one size. Without a default, it is required."""
    if default is not None and node.optional(position) is None:
        return default
    sizes = read_sizes(node, name, position, required=True)
    if len(sizes) != 1:
        raise Error(f"its '{name}' must be one number, not {sizes}")
    return sizes[0]


@converts("DFT")
def _dft(node: Node) -> Tensor:
    x = node[0]
    inverse = bool(node.choice("inverse", 0, 1))
    onesided = bool(node.choice("onesided", 0, 1))
    axes = [node.attribute("axis", int, 1)] if node.opset < 20 else read_integers(node, "axis", 2) or [-2]
    axis, last = normalise_axes("dft", [axes[0], -1], x.ndim)
    order = [*(n for n in range(last) if n != axis), axis, last]
    length = _read_size(node, "dft_length", 1, 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    result = ops.dft(ops.transpose(x, order), length, inverse=inverse, onesided=onesided)
    return ops.transpose(result, [*map(order.index, range(x.ndim))])


@converts("STFT")
def _stft(node: Node) -> Tensor:
    # PyTorch writes a real signal without the axis for its parts, and ONNX Runtime takes that.
    signal = ops.expand_dims(node[0], 2) if node[0].ndim == 2 else node[0]
    window = node.optional(2)
    if signal.ndim != 3:
        raise Error(f"its signal must have the axes [batch, samples, 1 or 2], not the shape {list(signal.shape)}")
    length = _read_size(node, "frame_length", 3, signal.shape[1] if window is None else volume(window.shape))
    wide = signal.dtype.widened
    cut = frames(converted(signal, wide), length, _read_size(node, "frame_step", 1))
    if window is not None:
        cut = ops.multiply(cut, as_vector(converted(window, wide), length, 2))
    return converted(ops.dft(cut, length, onesided=bool(node.choice("onesided", 1, 0))), signal.dtype)


@converts("MelWeightMatrix")
def _mel_weight_matrix(node: Node) -> Tensor:
    dtype = dtype_of(node.attribute("output_datatype", int, TensorProto.FLOAT), "its result")
    rate, lowest, highest = (ops.reshape(node[position], []) for position in (2, 3, 4))
    bands = _read_size(node, "num_mel_bins", 0)
    return mel_weights(bands, _read_size(node, "dft_length", 1), rate, lowest, highest, dtype)


@converts("Det")
def _det(node: Node) -> Tensor:
    return ops.determinant(node[0])
