"""Whole networks, each with inputs to try. MiniLM comes from the Hugging Face hub; the others are seeded."""

import functools
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from support import random_array, tokens

_example = runpy.run_path(Path(__file__).parents[1] / "examples/resnet18.py")


def mobilenetv2():
    net = _example["Network"]()
    bounds = net.weight(mean=0, spread=0), net.weight(mean=6, spread=0)

    def conv(*args, **options):
        return net.node("Clip", net.conv(*args, **options), *bounds)

    x, channels = conv("image", 3, 32, 3, 2), 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for growth, filters, count, stride in stages:
        for step in [stride, *[1] * (count - 1)]:
            wide = channels * growth
            y = x if growth == 1 else conv(x, channels, wide, 1)
            y = net.conv(conv(y, wide, wide, 3, step, groups=wide), wide, filters, 1)
            x, channels = net.node("Add", x, y) if (step, channels) == (1, filters) else y, filters
    return net.classifier(conv(x, channels, 1280, 1), 1280)


def resnet50():
    net = _example["Network"]()
    x = net.node("Relu", net.conv("image", 3, 64, 7, 2))
    x, channels = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, count, stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for step in [stride, *[1] * (count - 1)]:
            y = net.node("Relu", net.conv(x, channels, width, 1))
            y = net.conv(net.node("Relu", net.conv(y, width, width, 3, step)), width, 4 * width, 1)
            shortcut = x if channels == 4 * width else net.conv(x, channels, 4 * width, 1, step)
            x, channels = net.node("Relu", net.node("Add", y, shortcut)), 4 * width
    return net.classifier(x, channels)


@functools.cache
def network(name):
    """The model as `tw.compile` takes it, and some pairs of inputs and what ONNX Runtime makes of them."""
    rng = np.random.default_rng(0)
    if name == "minilm":
        model, feeds = (
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
            [tokens(rng, 2, 7), tokens(rng, 1, 67)],
        )
    else:
        build = {"resnet18": _example["resnet18"], "resnet50": resnet50, "mobilenetv2": mobilenetv2}[name]
        model, feeds = build().SerializeToString(), [{"image": random_array(rng, (1, 3, 224, 224))}]
    session = onnxruntime.InferenceSession(model)
    return model, [(feed, session.run(None, feed)[0]) for feed in feeds]
