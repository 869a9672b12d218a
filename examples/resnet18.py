"""Build a ResNet-18 with seeded weights as an ONNX model, compile it, check it against `reference`, and time it.

Usage: resnet18.py [FILE.onnx]      With a file name, the model is also saved there.
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw

TOLERANCE = 1e-4


class Network:
    """Collects ONNX nodes and their weights."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def weight(self, *shape: int, mean: float = 0, spread: float = 0.1) -> str:
        values = mean + spread * self.rng.standard_normal(shape, np.float32)
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(self, x: str, channels: int, filters: int, window: int, stride: int = 1, groups: int = 1) -> str:
        w = self.weight(filters, channels // groups, window, window, spread=(groups / (channels * window**2)) ** 0.5)
        y = self.node("Conv", x, w, strides=[stride] * 2, pads=[window // 2] * 4, group=groups)
        return self.node("BatchNormalization", y, *(self.weight(filters, mean=mean) for mean in (1, 0, 0, 1)))

    def block(self, x: str, channels: int, filters: int) -> str:
        stride = filters // channels
        y = self.conv(self.node("Relu", self.conv(x, channels, filters, 3, stride)), filters, filters, 3)
        shortcut = x if stride == 1 else self.conv(x, channels, filters, 1, stride)
        return self.node("Relu", self.node("Add", y, shortcut))

    def classifier(self, x: str, channels: int) -> onnx.ModelProto:
        """The whole model, from an `image` through the features `x` to the `logits`."""
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        self.nodes.append(
            helper.make_node("Gemm", [x, self.weight(1000, channels), self.weight(1000)], ["logits"], transB=1)
        )
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 1000])
        graph = helper.make_graph(self.nodes, "network", [image], [logits], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet18() -> onnx.ModelProto:
    net = Network()
    x = net.node("Relu", net.conv("image", 3, 64, 7, 2))
    x, channels = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        x, channels = net.block(x, channels, filters), filters
    return net.classifier(x, channels)


def main() -> None:
    proto = resnet18()
    if sys.argv[1:]:
        Path(sys.argv[1]).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(proto, sys.argv[1])
    feeds = {"image": np.random.default_rng(1).standard_normal((1, 3, 224, 224), np.float32)}

    start = time.perf_counter()
    model = tw.compile(proto)
    logits = model.run(feeds)["logits"]
    print(f"ResNet-18 for {model.target}: first result after {time.perf_counter() - start:.2f} s")

    times = []
    for _ in range(50):
        start = time.perf_counter()
        model.run(feeds)
        times.append(time.perf_counter() - start)
    print(f"median of {len(times)} runs on {model.threads} threads: {1e3 * statistics.median(times):.2f} ms")

    expected = tw.compile(proto, target="reference").run(feeds)["logits"]
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    print(f"relative error against the reference target: {error:.1e}")
    if not error <= TOLERANCE:
        sys.exit(f"that is more than the {TOLERANCE} allowed")


if __name__ == "__main__":
    main()
