"""The operators that ONNX Runtime adds to the standard ones. Importing this package registers their converters.

Most are in the domain `com.microsoft`. They mean what ONNX Runtime's CPU provider computes. The importer loads this
package only when it meets an operator that the standard does not have.
"""

from tilewright.onnx.microsoft import (
    activations,
    attention,
    grouped_attention,
    integer_products,
    narrow_weights,
    norms,
    products,
    qlinear,
    quantised_lstm,
    quantised_transformers,
    rotary,
)

__all__ = [
    "activations",
    "attention",
    "grouped_attention",
    "integer_products",
    "narrow_weights",
    "norms",
    "products",
    "qlinear",
    "quantised_lstm",
    "quantised_transformers",
    "rotary",
]
