"""Converters for the operators that draw random numbers."""

from collections.abc import Sequence

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, volume
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.node import Node, converts
from tilewright.onnx.tensors import dtype_of
from tilewright.ops import random
from tilewright.ops.elementwise import converted


def _bits(node: Node, shape: Sequence[Size], seed: float | None, part: int = 0) -> Tensor:
    return random.random_bits(node.scope.shared.draws.key(seed, part), shape)


def _dtype(node: Node, default: DType) -> DType:
    code = node.attribute("dtype", int, None)
    return default if code is None else dtype_of(code, "its result")


def _shape_and_float_dtype(node: Node) -> tuple[Sequence[Size], DType]:
    is_like = node.op_type.endswith("Like")
    dtype = _dtype(node, node[0].dtype if is_like else DType.FLOAT32)
    if not dtype.is_float:
        raise Error(f"its result must be float, not {dtype}; set its attribute 'dtype'")
    return node[0].shape if is_like else node.attribute("shape", list[int]), dtype


@converts("RandomUniform", "RandomUniformLike")
def _uniform(node: Node) -> Tensor:
    shape, dtype = _shape_and_float_dtype(node)
    bits = _bits(node, shape, node.attribute("seed", float, None))
    return random.uniform(bits, node.attribute("low", float, 0.0), node.attribute("high", float, 1.0), dtype)


@converts("RandomNormal", "RandomNormalLike")
def _normal(node: Node) -> Tensor:
    shape, dtype = _shape_and_float_dtype(node)
    seed = node.attribute("seed", float, None)
    bits = _bits(node, shape, seed)
    angle_bits = _bits(node, shape, seed, part=1) if dtype is DType.FLOAT64 else bits
    return random.normal(
        bits, angle_bits, node.attribute("mean", float, 0.0), node.attribute("scale", float, 1.0), dtype
    )


@converts("Bernoulli")
def _bernoulli(node: Node) -> Tensor:
    bits = _bits(node, node[0].shape, node.attribute("seed", float, None))
    return converted(random.bernoulli(bits, node[0]), _dtype(node, node[0].dtype))


@converts("Multinomial")
def _multinomial(node: Node) -> Tensor:
    logits = node[0]
    samples = node.attribute("sample_size", int, 1)
    dtype = _dtype(node, DType.INT32)
    if logits.ndim != 2:
        raise Error(f"its input must have the axes [batch, classes], not the shape {list(logits.shape)}")
    if samples < 1 or dtype not in (DType.INT32, DType.INT64):
        raise Error(f"it needs a positive sample_size and the dtype int32 or int64, not {samples} and {dtype}")
    bits = _bits(node, [logits.shape[0], samples], node.attribute("seed", float, None))
    return converted(random.multinomial(bits, logits), dtype)


@converts("Dropout")
def _dropout(node: Node) -> Tensor | tuple[Tensor, ...]:
    x = node[0]
    seed = node.attribute("seed", int, None)
    node.ignore("ratio")  # Only the opsets that have no training mode have this attribute.
    if node.optional(2) is None or _is_known_zero(node, 2) or _is_known_zero(node, 1):
        if not node.has_more_outputs:
            return x
        return x, ops.broadcast_to(constant(1, "bool" if node.opset >= 10 else x.dtype), x.shape)
    ratio = constant(0.5, x.dtype) if node.optional(1) is None else _scalar(node[1], "ratio")
    kept, mask = random.dropout(_bits(node, x.shape, seed), x, ratio, _scalar(node[2], "training_mode"))
    return (kept, mask) if node.has_more_outputs else kept


def _is_known_zero(node: Node, position: int) -> bool:
    return node.optional(position) is not None and node.is_constant(position) and not node.values(position).any()


def _scalar(x: Tensor, name: str) -> Tensor:
    if isinstance(count := volume(x.shape), int) and count != 1:
        raise Error(f"its {name} must be one value, not {x}")
    return ops.reshape(x, [])
