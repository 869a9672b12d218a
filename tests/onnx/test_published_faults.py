"""Faults that published files have shown, each reduced to a small model of its kind."""

import numpy as np
import onnx.parser

import tilewright as tw
from support import assert_close, run_onnxruntime


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')


def assert_agrees(model, target, *feeds):
    compiled = tw.compile(model, target)
    for feed in feeds:
        for got, want in zip(compiled.run(feed).values(), run_onnxruntime(model, feed), strict=True):
            assert_close(got, want)


def test_a_size_may_be_worked_out_long_before_it_is_read(target):
    """Mask R-CNN cuts a mask from `start - box`, and only then pads it by `start`."""
    model = parsed("""
        paste (int64[3] box) => (float[a] cut, float[b] padding) {
            start = ReduceMax(box)
            least = ReduceMin(box)
            offset = Sub(start, least)
            cut = Expand(one, offset)
            one = Constant<value = float[1] {1}>()
            padding = Expand(one, start)
        }""")
    assert_agrees(model, target, *({"box": np.array(box)} for box in ([5, 2, 9], [1, 4, 3])))
