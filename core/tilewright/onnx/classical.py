"""Converters for the operators of `ai.onnx.ml` that come before and after a neural network in a pipeline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright import ops
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.ir.dtype import DType
from tilewright.ir.index import volume
from tilewright.ir.tensor import Tensor, constant
from tilewright.onnx.node import Node, converts
from tilewright.onnx.protos import TensorProto
from tilewright.onnx.values import Container
from tilewright.ops.elementwise import converted
from tilewright.ops.ragged import only_if
from tilewright.ops.sorting import find

_MOST_GAPS = 1024
_MOST_GAPS_PER_KEY = 8


@dataclass(frozen=True, eq=False)
class ClassScores(Container):
    """What `ZipMap` gives: for each row of the scores, a map from the labels to that row's values."""

    labels: Tensor
    scores: Tensor
    kind = "a sequence of maps"

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.labels, self.scores]


@converts("ai.onnx.ml.Scaler")
def _scaler(node: Node) -> Tensor:
    x = _as_floats(node[0])
    offset = _per_feature(x, node.attribute("offset", list[float], [0.0]), "offset")
    scale = _per_feature(x, node.attribute("scale", list[float], [1.0]), "scale")
    return converted(ops.multiply(ops.subtract(x, offset), scale), DType.FLOAT32)


@converts("ai.onnx.ml.Normalizer")
def _normalizer(node: Node) -> Tensor:
    x = converted(node[0], DType.FLOAT32)
    match node.choice("norm", "MAX", "L1", "L2"):
        case "MAX":
            norm = ops.max(x, -1, keepdims=True)
        case "L1":
            norm = ops.sum(ops.abs(x), -1, keepdims=True)
        case _:
            norm = ops.sqrt(ops.sum(ops.multiply(x, x), -1, keepdims=True))
    return ops.divide(x, ops.where(ops.equal(norm, 0), 1, norm))


@converts("ai.onnx.ml.Binarizer")
def _binarizer(node: Node) -> Tensor:
    return ops.cast(ops.greater(_as_floats(node[0]), node.attribute("threshold", float, 0.0)), node[0].dtype)


@converts("ai.onnx.ml.Imputer")
def _imputer(node: Node) -> Tensor:
    x = node[0]
    if x.dtype.is_float:
        imputed: Sequence[float] = node.attribute("imputed_value_floats", list[float])
        replaced = node.attribute("replaced_value_float", float, 0.0)
    else:
        imputed = node.attribute("imputed_value_int64s", list[int])
        replaced = node.attribute("replaced_value_int64", int, 0)
    node.ignore("replaced_value_float", "replaced_value_int64")  # The one for the other type has no effect.
    is_missing = ops.not_equal(x, x) if math.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(is_missing, _per_feature(x, imputed, "imputed values"), x)


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def _extract_features(node: Node) -> Tensor:
    x = ops.expand_dims(node[0], 0) if node[0].ndim == 1 else node[0]
    return ops.take(x, ops.reshape(node[1], [volume(node[1].shape)]), -1)


@converts("ai.onnx.ml.FeatureVectorizer")
def _join_features(node: Node) -> Tensor:
    """Each input is cut to its stated number of features, or padded to it with zeros."""
    inputs = [_as_rows(converted(x, DType.FLOAT32)) for x in node.all_inputs()]
    widths = node.attribute("inputdimensions", list[int])
    if len(widths) != len(inputs):
        raise Error(f"its inputdimensions must have {len(inputs)} entries, not {len(widths)}")
    return ops.concat([ops.pad(x, [(0, 0), (0, n - x.shape[1])]) for x, n in zip(inputs, widths, strict=True)], 1)


@converts("ai.onnx.ml.OneHotEncoder")
def _one_hot_encoder(node: Node) -> Tensor:
    _refuse_strings(node, "cats_strings")
    categories = constant(node.attribute("cats_int64s", list[int]), DType.INT64)
    matches = ops.equal(ops.expand_dims(converted(node[0], DType.INT64), -1), categories)
    if not node.attribute("zeros", bool, True):
        matches = only_if(ops.all(ops.any(matches, -1)), matches, f"{node.label}: a value is in none of its categories")
    return ops.cast(matches, DType.FLOAT32)


@converts("ai.onnx.ml.LabelEncoder")
def _label_encoder(node: Node) -> Tensor:
    _refuse_strings(node, "classes_strings", "keys_strings", "values_strings")
    keys = _listed(node, "keys")
    values = _listed(node, "values")
    if keys.ndim != 1 or keys.shape != values.shape:
        raise Error(f"its keys and values must be lists of one length, not {list(keys.shape)} and {list(values.shape)}")
    default_float = node.attribute("default_float", float, -0.0)
    default_integer = node.attribute("default_int64", int, -1)
    node.ignore("default_string")
    default = converted(constant(default_float if values.dtype.is_float else default_integer), values.dtype)
    if (stored := node.attribute("default_tensor", TensorProto, None)) is not None:
        default = ops.reshape(node.scope.shared.weights.constant(stored, "default"), [])
    order = constant(np.argsort(evaluate([keys])[0], kind="stable"))
    outcomes = ops.concat([ops.take(values, order), ops.reshape(default, [1])])
    sorted_keys = ops.take(keys, order)
    labels = node[0]
    if (span := _dense_span(sorted_keys)) is None or labels.dtype is not keys.dtype:
        return ops.take(outcomes, find(labels, sorted_keys))
    # Each label of the span is searched for while compiling. Its two ends are no keys, so they stand for all others.
    table = ops.take(outcomes, find(ops.arange(span.start, span.stop, dtype=keys.dtype), sorted_keys))
    return ops.take(table, ops.subtract(ops.minimum(ops.maximum(labels, span.start), span.stop - 1), span.start))


def _dense_span(sorted_keys: Tensor) -> range | None:
    """From just below the least integer key to just above the greatest, if a table of that length is small."""
    if sorted_keys.dtype is not DType.INT64 or sorted_keys.shape == (0,):
        return None
    (keys,) = evaluate([sorted_keys])
    low = int(keys[0]) - 1
    high = int(keys[-1]) + 1
    is_small = high - low < _MOST_GAPS + _MOST_GAPS_PER_KEY * keys.size and max(-low, high) < 2**62
    return range(low, high + 1) if is_small else None


@converts("ai.onnx.ml.LinearRegressor")
def _linear_regressor(node: Node) -> Tensor:
    targets = node.attribute("targets", int, 1)
    intercepts = node.attribute("intercepts", list[float], [])
    scores = _linear_scores(node, targets, intercepts)
    transform = _transform(node)
    return scores if targets == 1 else _transformed(scores, transform)  # ONNX Runtime leaves one target as it is.


@converts("ai.onnx.ml.LinearClassifier")
def _linear_classifier(node: Node) -> tuple[Tensor, Tensor]:
    _refuse_strings(node, "classlabels_strings")
    node.ignore("multi_class")  # It tells how the model was trained.
    labels = node.attribute("classlabels_ints", list[int])
    intercepts = node.attribute("intercepts", list[float])
    scores = _linear_scores(node, len(intercepts), intercepts)
    if len(labels) != max(len(intercepts), 2):
        raise Error(f"it has {len(labels)} labels for {max(len(intercepts), 2)} classes")
    transform = _transform(node)
    if len(intercepts) > 1:
        return ops.take(constant(labels, DType.INT64), ops.argmax(scores, 1)), _transformed(scores, transform)
    # One score stands for the second of two classes.
    label = ops.where(ops.greater(ops.squeeze(scores, 1), 0), constant(labels[1]), constant(labels[0]))
    if transform == "LOGISTIC":
        return label, ops.sigmoid(ops.concat([ops.negative(scores), scores], 1))
    return label, ops.concat([ops.subtract(1, scores), scores], 1)


@converts("ai.onnx.ml.ZipMap")
def _zip_map(node: Node) -> ClassScores:
    _refuse_strings(node, "classlabels_strings")
    labels = node.attribute("classlabels_int64s", list[int])
    scores = _as_rows(node[0])
    return ClassScores(constant(labels, DType.INT64), ops.reshape(scores, [scores.shape[0], len(labels)]))


def _refuse_strings(node: Node, *names: str) -> None:
    for name in names:
        if node.attribute(name, list[str], []):
            raise Error(f"its {name} are strings, which are not supported; give the model numbers in their place")


def _as_floats(x: Tensor) -> Tensor:
    return x if x.dtype is DType.FLOAT64 else converted(x, DType.FLOAT32)


def _as_rows(x: Tensor) -> Tensor:
    """A matrix with a row for each sample. A vector is one sample."""
    return ops.reshape(x, [1, volume(x.shape)] if x.ndim < 2 else [x.shape[0], volume(x.shape[1:])])


def _per_feature(x: Tensor, values: Sequence[float], what: str) -> Tensor:
    """A constant of one value for all the features of `x`, or one for each."""
    if not values or (len(values) > 1 and x.ndim not in (1, 2)):
        raise Error(f"its {what} must hold one value, or one for each column of a matrix, not {len(values)}")
    return constant(values if len(values) > 1 else values[0], x.dtype)


def _listed(node: Node, role: str) -> Tensor:
    """The keys or the values of a `LabelEncoder`, from whichever attribute has them."""
    if integers := node.attribute(f"{role}_int64s", list[int], []):
        return constant(integers, DType.INT64)
    if floats := node.attribute(f"{role}_floats", list[float], []):
        return constant(floats, DType.FLOAT32)
    return node.scope.shared.weights.constant(node.attribute(f"{role}_tensor", TensorProto), role)


def _linear_scores(node: Node, count: int, intercepts: Sequence[float]) -> Tensor:
    """The product of the input's rows and `count` rows of coefficients, plus the intercepts if there are any."""
    coefficients = node.attribute("coefficients", list[float])
    if count < 1 or len(coefficients) % count or len(intercepts) not in (0, count):
        raise Error(f"its {len(coefficients)} coefficients and {len(intercepts)} intercepts do not make {count} rows")
    weights = constant(np.reshape(coefficients, (count, len(coefficients) // count)), DType.FLOAT32)
    scores = ops.dense(_as_rows(converted(node[0], DType.FLOAT32)), weights)
    return ops.add(scores, constant(intercepts, DType.FLOAT32)) if intercepts else scores


def _transform(node: Node) -> str:
    return node.choice("post_transform", "NONE", "SOFTMAX", "LOGISTIC")


def _transformed(scores: Tensor, transform: str) -> Tensor:
    if transform == "SOFTMAX":
        return ops.softmax(scores, axis=1)
    return ops.sigmoid(scores) if transform == "LOGISTIC" else scores
