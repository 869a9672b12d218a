"""Workloads of several operators: groups that the compiler fuses, and small whole models."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright import ops
from tilewright.ir.tensor import Tensor
from tilewright.testing.draw import Draw, Maker


def _scaled(draw: Draw, *shape: Any) -> Tensor:
    """Random weights, scaled so that a product with them is about as large as its data."""
    return draw.constant(shape, values=partial(draw.rng.normal, 0, math.prod(shape[1:]) ** -0.5))


def _conv(draw: Draw, x: Tensor, filters: Any, window: int = 3, stride: int = 1, groups: int = 1) -> Tensor:
    w = _scaled(draw, filters, x.shape[1] // groups, window, window)
    return ops.bias_add(ops.conv(x, w, stride=stride, padding=window // 2, groups=groups), draw.constant([filters]))


def _dense(draw: Draw, x: Tensor, width: int) -> Tensor:
    return ops.dense(x, _scaled(draw, width, x.shape[-1]), draw.constant([width]))


def _batch_norm(draw: Draw, x: Tensor) -> Tensor:
    channels: Any = x.shape[1]
    scale, bias, mean, variance = (
        draw.constant([channels], values=partial(draw.rng.uniform, 0.5, 1.5)) for _ in range(4)
    )
    return ops.batch_norm(x, scale, bias, mean, variance)


def _picture(draw: Draw, channels: int = 3) -> Tensor:
    return draw.data([2, channels, draw.size(9, 21), draw.size(11, 18)], open_axes=[0])


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return ops.batch_matmul(ops.softmax(ops.multiply(ops.batch_matmul(q, k), 0.3)), v, transpose_b=False)


def residual(draw: Draw) -> Tensor:
    x = _picture(draw, 12)
    return ops.relu(ops.add(_batch_norm(draw, _conv(draw, x, 12)), x))


def padded_pool(draw: Draw) -> Tensor:
    return ops.sigmoid(ops.max_pool(ops.pad(_picture(draw, 5), [(0, 0), (0, 0), (1, 0), (2, 1)]), 3, stride=2))


def dense_gelu(draw: Draw) -> Tensor:
    x = draw.data([3, 7, 19], open_axes=[0, 1])
    return ops.add(ops.gelu(_dense(draw, ops.tanh(x), 19)), x)


def moves(draw: Draw) -> Tensor:
    x = draw.data([5, 6, 19], open_axes=[0, 2])
    joined = ops.concat([ops.add(ops.flip(x, 1), 1), ops.slice(ops.exp(x), [1], [5], [2], [1])], 1)
    return ops.abs(ops.reshape(ops.transpose(joined, (2, 0, 1)), (-1, 4)))


def spelled_norm(draw: Draw) -> Tensor:
    x = draw.data([3, 5, 37], open_axes=range(3))
    centred = ops.subtract(x, ops.mean(x, -1, keepdims=True))
    return ops.divide(centred, ops.sqrt(ops.add(ops.mean(ops.power(centred, 2), -1, keepdims=True), 0.01)))


def spelled_attention(draw: Draw) -> Tensor:
    return _attend(*(draw.data([2, rows, width], open_axes=[0, 1]) for rows, width in [(9, 8), (13, 8), (13, 5)]))


def shared_result(draw: Draw) -> list[Tensor]:
    y = _conv(draw, _picture(draw), 7)
    return [ops.relu(y), y, ops.sum(ops.multiply(y, y), (2, 3))]


def random_graph(draw: Draw) -> list[Tensor]:
    """A convolution and five random operators, each of which must either accept its layout or have that undone."""
    x = draw.data((draw.pick(1, 2), draw.pick(3, 4, 8), draw.pick(1, 4, 7), draw.pick(4, 5)), open_axes=[0])
    made = [ops.relu(_conv(draw, x, draw.pick(4, 8)))]
    for _ in range(5):
        made.append(_random_step(draw, made))
    return [made[-1], draw.pick(*made[:-1])]


def _random_step(draw: Draw, made: list[Tensor]) -> Tensor:
    y = draw.pick(*made[-2:])
    axis = draw.pick(1, 1, 2, 3, -1)
    other = draw.pick(*[tensor for tensor in made if tensor.shape == y.shape])
    small = [size if isinstance(size, int) and draw.flag() else 1 for size in y.shape][draw.pick(0, 1, 3) :]
    steps: list[Callable[[], Tensor]] = [
        lambda: ops.relu(_conv(draw, y, draw.pick(4, 6, 8))),
        lambda: ops.add(y, draw.weights(small)),
        lambda: ops.subtract(ops.softmax(other, axis), y),
        lambda: ops.concat([y, other], axis),
        lambda: ops.transpose(y, draw.pick((0, 2, 1, 3), (0, 3, 2, 1), (0, 1, 3, 2))),
        lambda: ops.add(y, draw.pick(ops.mean, ops.max)(y, axis, keepdims=True)),
        lambda: ops.expand_dims(ops.sum(y, axis), axis),
        lambda: ops.pad(y, [(0, 0), (0, draw.pick(0, 1, 4)), (1, 0), (0, 0)], 2),
        lambda: ops.avg_pool(y, 2, stride=1, padding=1),
    ]
    return draw.pick(*steps)()


def resnet(draw: Draw) -> Tensor:
    x = ops.max_pool(ops.relu(_batch_norm(draw, _conv(draw, _picture(draw), 16, 7))), 3, stride=2, padding=1)
    for filters, stride in [(16, 1), (24, 2)]:
        y = _conv(draw, ops.relu(_conv(draw, x, filters, 3, stride)), filters)
        x = ops.relu(ops.add(y, x if stride == 1 else _conv(draw, x, filters, 1, stride)))
    return _dense(draw, ops.batch_flatten(ops.global_avg_pool(x)), 10)


def mobilenet(draw: Draw) -> Tensor:
    x = ops.clip(_conv(draw, _picture(draw), 8), 0, 6)
    for stride in (2, 1):
        y = ops.clip(_conv(draw, ops.clip(_conv(draw, x, 20, 1), 0, 6), 20, 3, stride, groups=20), 0, 6)
        y = _conv(draw, ops.multiply(y, ops.sigmoid(_conv(draw, ops.global_avg_pool(y), 20, 1))), 8, 1)
        x = ops.add(x, y) if stride == 1 else y
    return ops.softmax(_dense(draw, ops.batch_flatten(ops.global_avg_pool(x)), 10))


def unet(draw: Draw) -> Tensor:
    skip = ops.relu(_conv(draw, draw.data([1, 3, 10, 14], open_axes=[0]), 6))
    low = ops.relu(ops.group_norm(_conv(draw, ops.avg_pool(skip, 2), 12, groups=2), 3))
    up = ops.conv2d_transpose(low, _scaled(draw, 12, 5, 2, 2), stride=2)
    return _conv(draw, ops.concat([up, skip, ops.resize(low, [None, None, 10, 14], mode="linear")], 1), 2, 1)


def transformer(draw: Draw) -> Tensor:
    tokens = draw.data([2, draw.size(7, 19)], "int64", [0, 1], partial(draw.rng.integers, 0, 50))
    x = ops.take(draw.constant([50, 24]), tokens)
    heads = (ops.reshape(_dense(draw, x, 24), (*tokens.shape, 3, 8)) for _ in "qkv")
    mixed = ops.transpose(_attend(*(ops.transpose(head, (0, 2, 1, 3)) for head in heads)), (0, 2, 1, 3))
    x = ops.layer_norm(ops.add(x, _dense(draw, ops.reshape(mixed, x.shape), 24)), draw.constant([24]))
    return ops.layer_norm(ops.add(x, _dense(draw, ops.gelu(_dense(draw, x, 50)), 24)))


FUSIONS: list[Maker] = [residual, padded_pool, dense_gelu, moves, spelled_norm, spelled_attention, shared_result]
MODELS: list[Maker] = [resnet, mobilenet, unet, transformer]
