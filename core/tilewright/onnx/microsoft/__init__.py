"""The operators that ONNX Runtime adds to the standard ones. Importing this package registers their converters.

Most are in the domain `com.microsoft`. They mean what ONNX Runtime's CPU provider computes. The importer loads this
package only when it meets an operator that the standard does not have.
"""

from tilewright.onnx.microsoft import (
    activations,
    attention,
    blocked,
    diffusion,
    experts,
    grouped_attention,
    integer_products,
    linear_attention,
    narrow_weights,
    norms,
    position_bias,
    products,
    qlinear,
    quantised_lstm,
    quantised_transformers,
    rotary,
    twins,
)

__all__ = [
    "activations",
    "attention",
    "blocked",
    "diffusion",
    "experts",
    "grouped_attention",
    "integer_products",
    "linear_attention",
    "narrow_weights",
    "norms",
    "position_bias",
    "products",
    "qlinear",
    "quantised_lstm",
    "quantised_transformers",
    "rotary",
    "twins",
]
