"""Tiny models for the tests of `InferenceSession`, written in ONNX's text form."""

import numpy as np
from onnx import parser


def serialised(graph, ir_version=9):
    return parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": 18, "unknown": 1]> {graph}'
    ).SerializeToString()


SHIFT = serialised("""
    shift (float[n, 3] x) => (float[n, 3] y, float[3, n] z) <float[3] w = {1, 2, 3}> {
        y = Add(x, w)
        z = Transpose(x)
    }
""")
REFUSED = serialised("refused (float[n] x) => (float[n] y) { y = unknown.Mystery(x) }")
X = np.arange(6, dtype=np.float32).reshape(2, 3)
W = np.array([1, 2, 3], np.float32)
