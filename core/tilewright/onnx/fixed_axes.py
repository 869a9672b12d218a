"""The axes whose sizes some operators must know while compiling, because they say what form an input has."""

from collections.abc import Callable, Sequence

from tilewright import ops
from tilewright.ir.tensor import Tensor
from tilewright.onnx.questions import decide
from tilewright.onnx.shared import Shared
from tilewright.onnx.values import Value
from tilewright.ops.sized import sizes


def _all(rank: int) -> slice:
    return slice(None)


def _last(rank: int) -> slice:
    return slice(-1, None)


def _parts(rank: int) -> slice:
    """The axis that says whether a signal is real or complex. A signal of two axes has none."""
    return slice(max(rank - 1, 2), None)


_FIXED: dict[str, dict[int, Callable[[int], slice]]] = {
    "CausalConvWithState": {1: _all},
    "DFT": {0: _parts},
    "GatherND": {1: _last},
    "NonMaxSuppression": {2: _all, 3: _all, 4: _all},
    "OneHot": {2: _all},
    "STFT": {0: _parts},
    "ScatterND": {1: _last},
    "TopK": {1: _all},
}
"""For each operator, the axes of each of its inputs."""


def with_fixed_axes(shared: Shared, op: str, inputs: Sequence[Value | None]) -> list[Value | None]:
    """Return a node's inputs. Where such an axis is open, it gets the size that the run being compiled for gives it."""
    fixed = list(inputs)
    for position, which in _FIXED.get(op, {}).items():
        x = inputs[position] if position < len(inputs) else None
        if not isinstance(x, Tensor):
            continue
        axes = which(x.ndim)
        if not all(isinstance(size, int) for size in x.shape[axes]):
            shape = list(x.shape)
            shape[axes] = decide(shared, sizes(shape[axes]), f"the shape of its input {position}")
            fixed[position] = ops.reshape(x, shape)
    return fixed
