"""Keeps the phase of an empty frequency finite.

PyTorch's TorchScript exporter writes a spectrum's phase as `atan(imaginary / real)`, corrected for the quadrant. That
is NaN where both parts are 0, though `torch.angle` gives 0 there. Published vocoders take the phase of frequencies that
hold nothing, and run elsewhere only because a less exact transform leaves rounding noise in them.
"""

from tilewright import ops
from tilewright.dispatch.rewrites import Match, Op, Value, rewrite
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


def _unmoved(x: Tensor) -> Tensor:
    """The tensor that the elements of `x` were picked from."""
    while (call := made_by(x, *_MOVES)) is not None:
        x = call.inputs[0]
    return x
