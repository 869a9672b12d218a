"""Converts what callers feed to a session into what a compiled model takes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.onnxruntime.declarations import NodeArg
from tilewright.onnxruntime.element_types import dtype_named
from tilewright.onnxruntime.values import unwrapped

_PYTHON_VALUES = (list, tuple, int, float, np.generic)


class FeedConverter:
    def __init__(self, inputs: Iterable[NodeArg], scalars: Iterable[str]) -> None:
        """`scalars` are the names of the inputs that the file declares to have no axes."""
        self._types = {each.name: each.type for each in inputs}
        self._scalars = tuple(scalars)

    def converted(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        """Anything that is not understood is passed on, so that the model says what is wrong with it."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            return feeds
        for value in feeds.values():
            if type(value) is not np.ndarray:
                feeds = {name: self._value(name, unwrapped(value)) for name, value in feeds.items()}
                break
        # ONNX Runtime does not check the rank of such an input, and callers often give it the shape [1].
        for name in self._scalars:
            value = feeds.get(name)
            if isinstance(value, np.ndarray) and value.ndim and value.size == 1:
                feeds = {**feeds, name: value.reshape(())}
        return feeds

    def _value(self, name: str, value: Any) -> Any:
        kind = self._types.get(name, "")
        if "seq(" in kind and isinstance(value, list | tuple):
            return [_tensor(name, kind, unwrapped(element)) for element in value]
        return _tensor(name, kind, value)


def _tensor(name: str, kind: str, value: Any) -> Any:
    """Numbers and nested lists take the input's own element type."""
    element = re.search(r"tensor\((\w+)\)", kind)
    if element is None or not isinstance(value, _PYTHON_VALUES):
        return value
    try:
        return np.array(value, dtype_named(element[1]))
    except (TypeError, ValueError, OverflowError) as problem:
        raise Error(f"input '{name}' is not a {element[0]}: {problem}") from None
