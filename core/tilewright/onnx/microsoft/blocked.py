"""The domain `com.microsoft.nchwc`, which is in files that ONNX Runtime saves at its highest level of optimisation.

Between these operators, a tensor has the shape (N, C, H, W) but holds its elements in the order (N, C / b, H, W, b).
Standard operators work on such tensors too, so the converters give exactly that order. Each reads its input through
`_plain`, which undoes the order where it can without moving anything:

    file    ReorderInput -> Conv -> Sigmoid -> Conv -> ReorderOutput
    graph   conv -> sigmoid -> conv

The compiler then chooses its own layouts. No file states its block size b, which is that of the machine that saved it.
Like ONNX Runtime, we take it to be this machine's.
"""

import weakref
from collections.abc import Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.graph.graph import call_of, made_by
from tilewright.ir.index import Size, volume
from tilewright.ir.tensor import Tensor, postorder
from tilewright.onnx.microsoft.operands import with_rank
from tilewright.onnx.microsoft.products import fused_convolution
from tilewright.onnx.microsoft.standard import as_standard
from tilewright.onnx.node import Node, converts
from tilewright.onnx.questions import decide
from tilewright.ops.definition import operator
from tilewright.ops.sized import sizes
from tilewright.runtime.jit import host_processor

_DOMAIN = "com.microsoft.nchwc"

_plain_forms: weakref.WeakKeyDictionary[Tensor, Tensor] = weakref.WeakKeyDictionary()
"""For each tensor in blocks that `_plain` has been through, the same tensor in the usual order."""


def _block_size() -> int:
    """The number of channels in a block, for ONNX Runtime on this machine."""
    triple, _, extensions = host_processor()
    return 8 if triple.startswith("x86") and "avx512f" not in extensions else 16


def _blocks_of(channels: Size) -> int:
    size = _block_size()
    if not isinstance(channels, int) or channels % size:
        raise Error(
            f"{channels} channels do not fill blocks of {size}, so ONNX Runtime optimised this file for another kind "
            f"of processor; use the original model, or save it at the level ORT_ENABLE_EXTENDED"
        )
    return channels // size


@operator("com.microsoft.nchwc.in_blocks")
def _in_blocks(x: Tensor, size: int) -> Tensor:
    batch, channels, *sides = x.shape
    return ops.reshape(ops.transpose(ops.reshape(x, [batch, channels // size, size, *sides]), [0, 1, 3, 4, 2]), x.shape)


def _blocked(x: Tensor) -> Tensor:
    _blocks_of(x.shape[1])
    return _in_blocks(x, _block_size())


def _plain(blocked: Tensor) -> Tensor:
    """A tensor that is in blocks, in the usual order. The steps that made it are repeated on plain tensors."""
    _blocks_of(with_rank(blocked, "input", 4).shape[1])
    for x in postorder([blocked], lambda x: () if x in _plain_forms else _blocked_operands(x)):
        if x not in _plain_forms and (operands := _blocked_operands(x)):
            plain = {operand: _known_plain(operand) for operand in operands}
            step = call_of(_broadcast_in_blocks(x) or x)
            _plain_forms[x] = step.apply([plain.get(_before_reshape(given, operands), given) for given in step.inputs])
    return _known_plain(blocked)


def _known_plain(x: Tensor) -> Tensor:
    if made_by(x, "com.microsoft.nchwc.in_blocks"):
        return call_of(x).inputs[0]
    if x in _plain_forms:
        return _plain_forms[x]
    batch, channels, *sides = x.shape
    split = ops.reshape(x, [batch, _blocks_of(channels), *sides, _block_size()])
    return ops.reshape(ops.transpose(split, [0, 1, 4, 2, 3]), x.shape)


def _before_reshape(x: Tensor, operands: Sequence[Tensor]) -> Tensor:
    return call_of(x).inputs[0] if x not in operands and made_by(x, "reshape") else x


def _blocked_operands(x: Tensor) -> list[Tensor]:
    """The tensors in blocks that `x` is made from, if the same step on their plain forms gives its own plain form."""
    if x.call is None:
        return []
    if (step := _broadcast_in_blocks(x)) is not None:
        return [call_of(operand).inputs[0] for operand in call_of(step).inputs]
    if x.call.op == "concat" and x.call.attrs["axis"] in (1, -3):
        return [*x.call.inputs] if all(map(_has_whole_blocks, x.call.inputs)) else []
    operands = [operand for operand in x.call.inputs if volume(operand.shape) != 1]
    return operands if x.call.elementwise and all(operand.shape == x.shape for operand in operands) else []


def _broadcast_in_blocks(x: Tensor) -> Tensor | None:
    """The elementwise step in `reshape(step(reshape(a), reshape(b)))`, where the reshapes give the blocks an axis.

    ONNX Runtime writes this where `a` and `b` may differ in height and width, so that they broadcast.
    """

    def splits_blocks(whole: Tensor, split: Tensor) -> bool:
        if not _has_whole_blocks(whole):
            return False
        batch, channels, *sides = whole.shape
        return split.shape == (batch, _blocks_of(channels), *sides, _block_size()) and channels == x.shape[1]

    if not made_by(x, "reshape"):
        return None
    step = call_of(x).inputs[0]
    if step.call is None or not step.call.elementwise or not splits_blocks(x, step):
        return None
    is_split = (made_by(each, "reshape") and splits_blocks(call_of(each).inputs[0], each) for each in step.call.inputs)
    return step if all(is_split) else None


def _has_whole_blocks(x: Tensor) -> bool:
    return x.ndim == 4 and isinstance(x.shape[1], int) and x.shape[1] % _block_size() == 0


@converts(f"{_DOMAIN}.ReorderInput")
def _reorder_input(node: Node) -> Tensor:
    x = with_rank(node[0], "input", 4)
    if node.attribute("channels_last", bool, False):
        x = ops.transpose(x, [0, 3, 1, 2])
    if not isinstance(x.shape[1], int):
        (channels,) = decide(node.scope.shared, sizes(x.shape[1:2]), "its number of channels")
        x = ops.reshape(x, [x.shape[0], channels, *x.shape[2:]])
    padding = -x.shape[1] % _block_size()
    return _blocked(x if padding == 0 else ops.pad(x, [(0, 0), (0, padding), (0, 0), (0, 0)]))


@converts(f"{_DOMAIN}.ReorderOutput")
def _reorder_output(node: Node) -> Tensor:
    x = _plain(node[0])
    channels = node.attribute("channels", int)
    if channels != x.shape[1]:
        x = ops.split(x, [channels, x.shape[1] - channels], 1)[0]
    return ops.transpose(x, [0, 2, 3, 1]) if node.attribute("channels_last", bool, False) else x


@converts(f"{_DOMAIN}.Conv")
def _conv(node: Node) -> Tensor:
    """A filter's output channels are in blocks. So are its input channels, if it has enough of them for a block."""
    x = with_rank(node[0], "input", 4)
    w = with_rank(node[1], "weights", 4)
    size = _block_size()
    filters, depth, *window = w.shape
    if isinstance(depth, int) and depth < size:
        stored = ops.reshape(w, [_blocks_of(filters), depth, *window, size])
        usual = ops.transpose(stored, [0, 4, 1, 2, 3])
    else:
        stored = ops.reshape(w, [_blocks_of(filters), _blocks_of(depth), *window, size, size])
        usual = ops.transpose(stored, [0, 5, 1, 4, 2, 3])
    # A network's first layer reads its image as it is. Only such a tensor may have an open number of channels.
    is_plain = not isinstance(x.shape[1], int) or x.shape[1] < size
    residual = node.optional(3)
    residual = None if residual is None else _plain(residual)
    return _blocked(fused_convolution(node, x if is_plain else _plain(x), ops.reshape(usual, w.shape), residual))


@converts(*(f"{_DOMAIN}.{op}" for op in ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")))
def _pool(node: Node) -> Tensor:
    return _blocked(as_standard(node, node.op_type, [_plain(node[0])]))


@converts(f"{_DOMAIN}.Upsample")
def _upsample(node: Node) -> Tensor:
    x = _plain(node[0])
    scales = node.attribute("scales", list[int])
    if len(scales) != 4 or scales[:2] != [1, 1] or min(scales) < 1:
        raise Error(f"its scales must be 1, 1 and two positive numbers, not {scales}")
    sides = [None if scale == 1 else size * scale for size, scale in zip(x.shape, scales, strict=True)]
    mode = node.choice("mode", "nearest", "linear")
    coordinates = node.choice("coordinate_transformation_mode", "asymmetric", "align_corners", "half_pixel")
    return _blocked(ops.resize(x, sides, mode=mode, coordinates=coordinates, rounding="floor"))
