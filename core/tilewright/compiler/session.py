"""The common calls of ONNX Runtime's `InferenceSession`, so that trying tilewright is a one-line change."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler.models import compile
from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime.plan import TensorInfo

_TARGETS = {"CPUExecutionProvider": "cpu", "CUDAExecutionProvider": "cuda"}
_TYPES = {"float32": "float", "float64": "double"}


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str]


class InferenceSession:
    """The first of `providers` chooses the target; there is no fallback to the others.

    Of `sess_options`, only `intra_op_num_threads` counts. Other keywords are those of `tw.compile`.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        first = providers[0] if providers else "CPUExecutionProvider"
        settings = provider_options[0] if provider_options else {}
        self._provider, settings = (first, settings) if isinstance(first, str) else first
        if self._provider not in _TARGETS:
            raise Error(
                f"the first provider must be {' or '.join(_TARGETS)}, not {first!r}; choose others with target="
            )
        implied: dict[str, Any] = {
            "threads": getattr(sess_options, "intra_op_num_threads", 0) or None,
            "device": settings.get("device_id"),
        }
        self._model = compile(path_or_bytes, options.pop("target", _TARGETS[self._provider]), **implied | options)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Array]:
        """The outputs with these names, or else all of them. An input may also be a nested list."""
        known = [info.name for info in self._model.outputs]
        if unknown := [name for name in output_names or () if name not in known]:
            raise Error(f"the model has no output {unknown[0]!r}; its outputs are {', '.join(known)}")
        if isinstance(input_feed, Mapping):
            lists = [info for info in self._model.inputs if isinstance(input_feed.get(info.name), list)]
            input_feed = {**input_feed, **{info.name: _from_list(info, input_feed[info.name]) for info in lists}}
        outputs = self._model.run(input_feed)
        return [outputs[name] for name in output_names or known]

    def get_inputs(self) -> list[NodeArg]:
        return [*map(_described, self._model.inputs)]

    def get_outputs(self) -> list[NodeArg]:
        return [*map(_described, self._model.outputs)]

    def get_providers(self) -> list[str]:
        return [self._provider]


def _from_list(info: TensorInfo, values: list[Any]) -> Array:
    try:
        return np.array(values, info.dtype.numpy)
    except (TypeError, ValueError, OverflowError) as problem:
        raise Error(f"input '{info.name}' is not an array of {info.dtype}: {problem}") from None


def _described(info: TensorInfo) -> NodeArg:
    shape = [size if isinstance(size, int) else str(size) for size in info.shape]
    return NodeArg(info.name, f"tensor({_TYPES.get(info.dtype, info.dtype)})", shape)
