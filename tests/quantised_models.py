"""Small quantised ONNX models. With scales that are powers of two, floats make no error in them."""

import itertools

import numpy as np
from onnx.helper import make_node

from support import onnx_model, pick


class Builder:
    def __init__(self, rng, *, is_exact=True):
        self.rng, self.is_exact, self.nodes, self.weights = rng, is_exact, [], {}
        self._names = (f"t{n}" for n in itertools.count())

    def __call__(self, op, *inputs, results=1, **attributes):
        names = [x if isinstance(x, str) else next(self._names) for x in inputs]
        self.weights |= {name: x for name, x in zip(names, inputs, strict=True) if name is not x}
        outputs = list(itertools.islice(self._names, results))
        self.nodes.append(make_node(op, names, outputs, **attributes))
        return outputs if results > 1 else outputs[0]

    def bytes(self, shape, dtype):
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)

    def scale(self, exponent, shape=()):
        spread = 2.0 ** self.rng.integers(0, 2, shape) if self.is_exact else self.rng.uniform(1, 2, shape)
        return np.asarray(2.0**exponent * spread, np.float32)

    def pair(self, x, scale, zero):
        return self("DequantizeLinear", self("QuantizeLinear", x, scale, zero), scale, zero)

    def rounded(self, x, dtype="int8", exponent=-5):
        zero = pick(self.rng, np.iinfo(dtype).min, np.iinfo(dtype).min + int(self.rng.integers(64, 192)))
        return self.pair(x, self.scale(exponent), np.array(zero, dtype))

    def stored(self, shape, dtype="int8", axis=0, *, is_centred=True):
        """Weights, with a scale for each place on `axis`, or one for all."""
        each = () if axis is None else (shape[axis],)
        zero = np.full(each, np.iinfo(dtype).min + 128, dtype) if is_centred else self.bytes(each, dtype)
        return self("DequantizeLinear", self.bytes(shape, dtype), self.scale(-11, each), zero, axis=axis or 0)

    def bias(self, size):
        return self("DequantizeLinear", self.rng.integers(-9999, 9999, size, np.int32), self.scale(-14))

    def model(self, inputs, *outputs):
        return onnx_model(self.nodes, inputs, outputs, self.weights, opset=19)


def residual_network(b, dtype):
    scale, zero = b.scale(-5), np.array(np.iinfo(dtype).min + 9, dtype)
    x = b.pair(b("Conv", b.rounded("x", dtype), b.stored((16, 3, 3, 3)), b.bias(16), pads=[1] * 4), scale, zero)
    x = b.pair(b("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), scale, zero)
    shortcut = b.rounded(b("Conv", x, b.stored((24, 16, 1, 1))), dtype)
    y = b.rounded(b("Conv", x, b.stored((24, 16, 3, 3)), b.bias(24), pads=[1] * 4), dtype)
    y = b.rounded(b("Relu", b("Add", y, shortcut)), dtype)
    y = b.rounded(b("Conv", y, b.stored((24, 1, 3, 3)), group=24), dtype, -7)
    return b.model({"x": (2, 3, 14, 13)}, y)
