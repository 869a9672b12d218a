"""Converters for rare operators of ONNX's first opset. Some have changed since."""

from tilewright import ops
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node, converts
from tilewright.ops.elementwise import converted
from tilewright.ops.roi_pool import max_roi_pool


@converts("ThresholdedRelu")
def _thresholded_relu(node: Node) -> Tensor:
    x = node[0]
    return ops.where(ops.greater(converted(x, x.dtype.widened), node.attribute("alpha", float, 1.0)), x, 0)


@converts("MeanVarianceNormalization")
def _normalise(node: Node) -> Tensor:
    x = converted(node[0], node[0].dtype.widened)
    if node.opset < 9:
        axes = [0, 1, 2, 3] if node.attribute("across_channels", bool, False) else [0, 2, 3]
        divides = node.attribute("normalize_variance", bool, True)
    else:
        axes = node.attribute("axes", list[int], [0, 2, 3]) or [*range(x.ndim)]
        divides = True
    epsilon = node.attribute("epsilon", float, 1e-9)
    result = ops.subtract(x, ops.mean(x, axes, keepdims=True))
    if divides:
        deviation = ops.sqrt(ops.mean(ops.multiply(result, result), axes, keepdims=True))
        result = ops.divide(result, ops.add(deviation, epsilon))
    return converted(result, node[0].dtype)


@converts("MaxRoiPool")
def _max_roi_pool(node: Node) -> Tensor:
    bins = node.attribute("pooled_shape", list[int])
    return max_roi_pool(node[0], node[1], bins, node.attribute("spatial_scale", float, 1.0))
