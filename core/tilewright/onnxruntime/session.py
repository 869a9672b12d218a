"""`InferenceSession`, with ONNX Runtime's signatures, on a compiled model."""

from __future__ import annotations

import functools
import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from tilewright.compiler.models import compile
from tilewright.errors import Error
from tilewright.onnxruntime.binding import IOBinding
from tilewright.onnxruntime.declarations import ModelMetadata, NodeArg
from tilewright.onnxruntime.engine import Engine
from tilewright.onnxruntime.environment import session_defaults
from tilewright.onnxruntime.errors import InvalidArgument, catchable
from tilewright.onnxruntime.options import SessionOptions
from tilewright.onnxruntime.providers import ProviderList, Providers, choose_providers
from tilewright.onnxruntime.values import wrapped
from tilewright.runtime.model import Model

COMPILE_OPTIONS = frozenset(inspect.signature(compile).parameters) - {"model"}
_OPTIONS_WITHOUT_EFFECT = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
"""These keywords steer ONNX Runtime's own work."""


class InferenceSession:
    """The first available provider chooses the target. Other keywords are those of `tw.compile`, and come first."""

    _logs_errors = False

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: ProviderList | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(sess_options, "intra_op_num_threads") and sess_options is not None:
            raise catchable(InvalidArgument, f"sess_options must be a SessionOptions, got {sess_options!r}")
        # ONNX Runtime ignores any keyword that it does not know, so programs that pass one are in use.
        for name in sorted(options.keys() - COMPILE_OPTIONS - _OPTIONS_WITHOUT_EFFECT):
            warnings.warn(f"InferenceSession has no option '{name}', so it is ignored", stacklevel=2)
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        # Libraries read these two private attributes of ONNX Runtime's sessions.
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._model_bytes = None if is_path else path_or_bytes
        sess_options = SessionOptions() if sess_options is None else sess_options
        compile_options = session_defaults | {name: options[name] for name in options.keys() & COMPILE_OPTIONS}
        chosen = choose_providers(providers, provider_options, compile_options)
        self._sess = Engine(path_or_bytes, sess_options, chosen, compile_options, self._logs_errors)

    @functools.cached_property
    def _model(self) -> Model:
        """The compiled model, for a debugger. This is not a plain property, so that a subclass may use the name."""
        return self._sess.model

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return the outputs with these names, or else all of them.

        An input is an array, a DLPack tensor, an `OrtValue`, a nested list or a number.
        """
        return self._sess.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        return [*map(wrapped, self._sess.run(output_names, input_dict_ort_values, run_options))]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Any,
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error_message)`."""
        from tilewright.onnxruntime.background import run_in_background

        run = functools.partial(self._sess.run, output_names, dict(input_feed), run_options)
        run_in_background(run, callback, user_data)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise catchable(InvalidArgument, "the binding is not for this session; make one with its io_binding()")
        iobinding.run_by(lambda inputs, out: self._sess.execute(inputs, out, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return _copied(self._sess.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _copied(self._sess.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copied(self._sess.overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return replace(self._sess.metadata, custom_metadata_map=dict(self._sess.metadata.custom_metadata_map))

    def get_session_options(self) -> Any:
        return self._sess.options

    def get_providers(self) -> list[str]:
        return [*self._sess.providers]

    def get_provider_options(self) -> Providers:
        return {name: dict(settings) for name, settings in self._sess.providers.items()}

    def set_providers(
        self, providers: ProviderList | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        chosen = choose_providers(providers, provider_options, self._sess.compile_options)
        self._sess = self._sess.with_providers(chosen)

    def disable_fallback(self) -> None:
        """Has nothing to do, since a run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """Has no effect. A run that fails raises its error."""

    def end_profiling(self) -> str:
        """Stop profiling and write the trace. Return its path, which is empty if the session was not profiling."""
        profiler = self._sess.profiler
        self._sess.profiler = None
        return "" if profiler is None else profiler.write()

    def get_profiling_start_time_ns(self) -> int:
        return self._sess.profiling_start_ns

    def __copy__(self) -> Self:
        """A copy shares the compiled model, which never changes."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __getstate__(self) -> Any:
        raise Error(
            "a session cannot be pickled, as ONNX Runtime's cannot. Make it again in the other process, where the "
            "cache makes that quick; or save the model with tw.export, and open it with tw.load"
        )


def _copied(described: list[NodeArg]) -> list[NodeArg]:
    """Callers often write their own sizes into the shapes that they are given."""
    return [NodeArg(name, kind, [*shape]) for name, kind, shape in described]
