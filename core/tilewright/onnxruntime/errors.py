"""Errors that a caller can catch both as a `tw.Error`, and by the class that ONNX Runtime would have raised."""

import functools
from typing import Any

from tilewright.errors import Error
from tilewright.onnxruntime.environment import real_onnxruntime


class Fail(Error, RuntimeError):
    """A model is refused, or a run is terminated."""


class InvalidArgument(Error, ValueError, RuntimeError):
    """A call's arguments are refused. ONNX Runtime raises `ValueError` or `RuntimeError` for some of these."""


class NoSuchFile(Error):
    """The model's file is not there."""


def catchable(kind: type[Error], problem: Error | str) -> Error:
    """Return an error of this kind. If the real package is imported, it is also of that one's class of this name."""
    real = real_onnxruntime()
    if real is None:
        return kind(str(problem))
    theirs = getattr(real.capi.onnxruntime_pybind11_state, kind.__name__)
    return _joined(kind, theirs)(str(problem))  # type: ignore[arg-type]  # A class is hashable.


@functools.cache
def _joined(ours: type[Error], theirs: type[Exception]) -> type[Error]:
    def reduce(error: Error) -> tuple[Any, ...]:
        """A pool of processes pickles its workers' errors, and could not find this class by its name."""
        return catchable, (ours, str(error))

    return type(ours.__name__, (ours, theirs), {"__module__": __name__, "__reduce__": reduce})
