"""Keeps the phase of a spectrum right where its parts are exactly 0.

PyTorch's TorchScript exporter writes a phase as `atan(imaginary / real)`, corrected for the quadrant. That differs from
`torch.angle` in two places. It is NaN and not 0 where both parts are 0, and it is -pi and not pi for a negative real
number. Published vocoders meet both cases, and run elsewhere only because a less exact transform leaves rounding noise
in place of the zeros.
"""

from tilewright import ops
from tilewright.dispatch.rewrites import Match, Number, Op, Value, rewrite
from tilewright.graph.graph import made_by
from tilewright.ir.tensor import Tensor

_MOVES = ("cast", "expand_dims", "reshape", "slice", "split", "squeeze", "take", "transpose")


@rewrite("phase_of_zero", Op("atan", Op("divide", Value("imaginary"), Value("real"), shared=True)), phase="imported")
def phase_of_zero(match: Match) -> Tensor | None:
    imaginary, real = match["imaginary"], match["real"]
    spectrum = _unmoved(real)
    if made_by(spectrum, "fft_output") is None or _unmoved(imaginary) is not spectrum:
        return None
    is_zero = ops.logical_and(ops.equal(real, 0), ops.equal(imaginary, 0))
    return ops.atan(ops.divide(imaginary, ops.where(is_zero, 1, real)))


_ARCTANGENT = Op("atan", Op("divide", Value("imaginary"), Value("real"), shared=True), shared=True)
_CORRECTED_FOR_QUADRANT = Op(
    "where",
    Op("greater", Value("imaginary"), Number("zero"), shared=True),
    Op("add", _ARCTANGENT, Value("added"), name="above", shared=True),
    Op("subtract", _ARCTANGENT, Value("subtracted"), name="below", shared=True),
)


@rewrite("phase_of_negative_real", _CORRECTED_FOR_QUADRANT, phase="imported")
def phase_of_negative_real(match: Match) -> Tensor | None:
    """Give a frequency with no imaginary part, such as the first of a real signal, the correction of the upper half.

    ONNX Runtime's rounding noise has that effect, unless the length is a power of two. Its zeros are then exact too,
    so the graph is left as it is written.
    """
    transform = made_by(_unmoved(match["imaginary"]), "fft_output")
    if transform is None or match["zero"] != 0:
        return None
    length = transform.inputs[0].shape[-1]
    if isinstance(length, int) and length.bit_count() == 1:
        return None
    return ops.where(ops.greater_equal(match["imaginary"], 0), match["above"], match["below"])


def _unmoved(x: Tensor) -> Tensor:
    """The tensor that the elements of `x` were picked from."""
    while (call := made_by(x, *_MOVES)) is not None:
        x = call.inputs[0]
    return x
