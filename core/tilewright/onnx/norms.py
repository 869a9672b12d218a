"""Converters for operators that rescale values by their statistics."""

import math

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size, as_index, volume
from tilewright.ir.tensor import Tensor
from tilewright.onnx.indexing import mark_largest
from tilewright.onnx.node import Node, converts
from tilewright.onnx.tensors import dtype_of
from tilewright.ops.definition import normalise_axis
from tilewright.ops.elementwise import as_vector, converted

_ALONG_AN_AXIS = {"Softmax": ops.softmax, "LogSoftmax": ops.log_softmax, "Hardmax": mark_largest}


@converts("LayerNormalization")
def _layer_norm(node: Node) -> Tensor | tuple[Tensor, ...]:
    stash = dtype_of(node.attribute("stash_type", int, 1), "its statistics")  # We never work in less than float32.
    x = node[0]
    axis = node.attribute("axis", int, -1)
    epsilon = node.attribute("epsilon", float, 1e-5)
    result = ops.layer_norm(x, node[1], node.optional(2), axis=axis, epsilon=epsilon)
    if not node.has_more_outputs:
        return result
    wide = converted(x, x.dtype.widened)
    axes = range(axis % x.ndim, x.ndim)
    factor = ops.divide(1, ops.sqrt(ops.add(ops.variance(wide, axes, keepdims=True), epsilon)))
    return result, converted(ops.mean(wide, axes, keepdims=True), stash), converted(factor, stash)


@converts("InstanceNormalization")
def _instance_norm(node: Node) -> Tensor:
    x = node[0]
    epsilon = node.attribute("epsilon", float, 1e-5)
    if x.ndim < 3:
        raise Error(f"its data must have a batch, channels and spatial axes, got {list(x.shape)}")
    return _normalised(x, x.shape[1], node[1], node[2], epsilon, per_group=True)


@converts("GroupNormalization")
def _group_norm(node: Node) -> Tensor:
    node.ignore("stash_type")  # The statistics are never narrower than float32.
    if node[0].ndim < 2:
        raise Error(f"its data must have a batch and channels, got {list(node[0].shape)}")
    groups = node.attribute("num_groups", int)
    epsilon = node.attribute("epsilon", float, 1e-5)
    return _normalised(node[0], groups, node[1], node[2], epsilon, per_group=node.opset < 21)


def _normalised(x: Tensor, groups: Size, scale: Tensor, bias: Tensor, epsilon: float, *, per_group: bool) -> Tensor:
    image = x if 3 <= x.ndim <= 5 else ops.reshape(x, [*x.shape[:2], volume(x.shape[2:])])
    result = ops.group_norm(converted(image, x.dtype.widened), groups, epsilon=epsilon)
    channels = x.shape[1]
    for apply, vector in ((ops.multiply, scale), (ops.add, bias)):
        if per_group and groups != channels:
            repeated = ops.broadcast_to(as_vector(vector, groups, 2), [groups, as_index(channels) // groups])
            vector = ops.reshape(repeated, [channels])
        result = apply(result, as_vector(converted(vector, result.dtype), channels, image.ndim - 1))
    return converted(result if image is x else ops.reshape(result, x.shape), x.dtype)


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Tensor | tuple[Tensor, ...]:
    x = node[0]
    vectors = [node[position] for position in range(1, 5)]
    epsilon = node.attribute("epsilon", float, 1e-5)
    momentum = node.attribute("momentum", float, 0.9)
    is_training = node.attribute("training_mode", bool, False) if node.opset >= 14 else node.has_more_outputs
    data = x
    if not node.attribute("spatial", bool, True) or x.ndim == 1:  # Each cell of an item is a channel of its own.
        data = ops.batch_flatten(x)
        vectors = [ops.reshape(vector, [volume(vector.shape)]) for vector in vectors]
    scale, bias, *statistics = vectors
    found = _batch_statistics(data) if is_training else statistics
    result = ops.batch_norm(data, scale, bias, *found, epsilon=epsilon)
    result = result if data is x else ops.reshape(result, x.shape)
    if not is_training:
        return result
    running = [_moved_towards(old, new, momentum) for old, new in zip(statistics, found, strict=True)]
    # Before opset 14 the batch's own statistics follow. ONNX Runtime gives the inverse deviation for the variance.
    mean, variance = found
    saved = [mean, ops.divide(1, ops.sqrt(ops.add(variance, epsilon)))] if node.opset < 14 else []
    return result, *running, *(converted(each, x.dtype) for each in saved)


def _batch_statistics(x: Tensor) -> list[Tensor]:
    """The mean and the variance of each channel, over the whole batch."""
    wide = converted(x, x.dtype.widened)
    axes = [0, *range(2, x.ndim)]
    return [ops.mean(wide, axes), ops.variance(wide, axes)]


def _moved_towards(running: Tensor, current: Tensor, momentum: float) -> Tensor:
    kept = ops.multiply(converted(running, current.dtype), momentum)
    return converted(ops.add(kept, ops.multiply(current, 1 - momentum)), running.dtype)


@converts(*_ALONG_AN_AXIS)
def _softmax(node: Node) -> Tensor:
    x = node[0]
    apply = _ALONG_AN_AXIS[node.op_type]
    axis = normalise_axis("softmax", node.attribute("axis", int, -1 if node.opset >= 13 else 1), x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return apply(x, axis)
    # Before opset 13, the axis and all after it are normalised together.
    return ops.reshape(apply(ops.reshape(x, [*x.shape[:axis], volume(x.shape[axis:])]), -1), x.shape)


@converts("LpNormalization")
def _lp_normalisation(node: Node) -> Tensor:
    axis = node.attribute("axis", int, -1)
    order = node.choice("p", 2, 1)
    x = converted(node[0], node[0].dtype.widened)
    largest = ops.max(ops.abs(x), axis, keepdims=True)  # Dividing by it first keeps the squares in range.
    scaled = ops.divide(x, ops.where(ops.less(largest, math.inf), largest, 1))
    total = ops.sum(ops.abs(scaled) if order == 1 else ops.multiply(scaled, scaled), axis, keepdims=True)
    result = ops.divide(scaled, total if order == 1 else ops.sqrt(total))
    return converted(ops.where(ops.equal(largest, 0), 0, result), node[0].dtype)


@converts("LRN")
def _local_response(node: Node) -> Tensor:
    x = converted(node[0], node[0].dtype.widened)
    size = node.attribute("size", int)
    if x.ndim < 2:
        raise Error(f"its data must have a batch and channels, got {list(x.shape)}")
    squares = ops.reshape(ops.multiply(x, x), [x.shape[0], 1, x.shape[1], volume(x.shape[2:])])
    padding = [(size - 1) // 2, 0, size // 2, 0]
    mean = ops.avg_pool(squares, [size, 1], stride=1, padding=padding, count_include_pad=True)
    scaled = ops.multiply(ops.reshape(mean, x.shape), node.attribute("alpha", float, 1e-4))
    base = ops.add(scaled, node.attribute("bias", float, 1.0))
    return converted(ops.divide(x, ops.power(base, node.attribute("beta", float, 0.75))), node[0].dtype)
