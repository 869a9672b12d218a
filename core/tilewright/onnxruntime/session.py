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
from tilewright.onnxruntime.declarations import ModelMetadata, NodeArg, as_shown
from tilewright.onnxruntime.environment import session_defaults
from tilewright.onnxruntime.errors import Fail, InvalidArgument, NoSuchFile, catchable
from tilewright.onnxruntime.feeds import FeedConverter
from tilewright.onnxruntime.loading import config_entry, load
from tilewright.onnxruntime.options import SessionOptions
from tilewright.onnxruntime.profiling import Profiler
from tilewright.onnxruntime.providers import CPU, ProviderList, Providers, choose_providers, implied_options
from tilewright.onnxruntime.real_options import with_adapters
from tilewright.onnxruntime.values import wrapped
from tilewright.runtime.model import Out

COMPILE_OPTIONS = frozenset(inspect.signature(compile).parameters) - {"model"}
_OPTIONS_WITHOUT_EFFECT = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
"""These keywords steer ONNX Runtime's own work."""


class InferenceSession:
    """The first available provider chooses the target. Other keywords are those of `tw.compile`, and come first."""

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
        # Libraries read these three private attributes of ONNX Runtime's sessions.
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._model_bytes = None if is_path else path_or_bytes
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        self._compile_options = session_defaults | {name: options[name] for name in options.keys() & COMPILE_OPTIONS}
        self._profiler = None
        if getattr(sess_options, "enable_profiling", False):
            self._profiler = Profiler(sess_options.profile_file_prefix)
        self._profiling_start_time_ns = 0 if self._profiler is None else self._profiler.start_ns
        self._load(self._chosen(providers, provider_options))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return the outputs with these names, or else all of them.

        An input is an array, a DLPack tensor, an `OrtValue`, a nested list or a number.
        """
        if output_names and not self._output_names.issuperset(output_names):
            unknown = next(name for name in output_names if name not in self._output_names)
            known = ", ".join(each.name for each in self._outputs_meta)
            raise catchable(InvalidArgument, f"the model has no output {unknown!r}; its outputs are {known}")
        outputs = self._execute(input_feed, None, run_options)
        return [outputs[name] for name in output_names] if output_names else [*outputs.values()]

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        return [*map(wrapped, InferenceSession.run(self, output_names, input_dict_ort_values, run_options))]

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

        run = functools.partial(InferenceSession.run, self, output_names, dict(input_feed), run_options)
        run_in_background(run, callback, user_data)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise catchable(InvalidArgument, "the binding is not for this session; make one with its io_binding()")
        try:
            iobinding.run_by(lambda inputs, out: self._execute(inputs, out, run_options))
        except Error as problem:
            if type(problem) is not Error:
                raise
            raise catchable(InvalidArgument, problem) from None

    def get_inputs(self) -> list[NodeArg]:
        return _copied(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return _copied(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copied(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return replace(self._model_meta, custom_metadata_map=dict(self._model_meta.custom_metadata_map))

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [*self._providers]

    def get_provider_options(self) -> Providers:
        return {name: dict(settings) for name, settings in self._provider_options.items()}

    def set_providers(
        self, providers: ProviderList | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        """Choose other providers. If they mean another target or device, the model is read and compiled again."""
        chosen = self._chosen(providers, provider_options)
        if implied_options(chosen) != implied_options(self._provider_options):
            self._load(chosen)
        self._providers = [*chosen]
        self._provider_options = chosen

    def disable_fallback(self) -> None:
        """Has nothing to do, since a run that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """Has no effect. A run that fails raises its error."""

    def end_profiling(self) -> str:
        """Stop profiling and write the trace. Return its path, which is empty if the session was not profiling."""
        profiler = self._profiler
        self._profiler = None
        return "" if profiler is None else profiler.write()

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def _chosen(self, providers: ProviderList | None, options: Sequence[Mapping[Any, Any]] | None) -> Providers:
        chosen = choose_providers(providers, options, self._compile_options)
        is_on_cpu = next(iter(chosen)) == CPU and "target" not in self._compile_options
        if is_on_cpu and config_entry(self._sess_options, "session.disable_cpu_ep_fallback") == "1":
            raise catchable(Fail, "session.disable_cpu_ep_fallback is set, but no other provider is available")
        return chosen

    def _load(self, providers: Providers) -> None:
        source = self._model_bytes if self._model_path is None else self._model_path
        try:
            model, declared = load(source, self._sess_options, implied_options(providers) | self._compile_options)
        except Error as problem:
            is_missing = self._model_path is not None and not os.path.exists(self._model_path)
            raise self._reported(NoSuchFile if is_missing else Fail, problem) from None
        axes = {axis for each in declared.inputs for axis in each.shape or () if isinstance(axis, str)}
        self._model = model
        self._providers = [*providers]
        self._provider_options = providers
        self._model_meta = declared.metadata
        self._inputs_meta = as_shown(declared.inputs, model.inputs, set())
        self._outputs_meta = as_shown(declared.outputs, model.outputs, axes)
        self._overridable_initializers = [
            NodeArg(each.name, each.type, [*(each.shape or ())]) for each in declared.overridable_initializers
        ]
        self._output_names = frozenset(each.name for each in self._outputs_meta)
        scalars = [each.name for each in (*declared.inputs, *declared.overridable_initializers) if each.shape == ()]
        self._feeds = FeedConverter([*self._inputs_meta, *self._overridable_initializers], scalars)

    def _execute(self, feeds: Mapping[str, Any], out: Out, run_options: Any) -> dict[str, Any]:
        if run_options is not None:
            _require_runnable(run_options)
        try:
            feeds = self._feeds.converted(feeds)
            if self._profiler is None:
                outputs = self._model.run(feeds, out)
            else:
                outputs = self._profiler.run(self._model, feeds, out)
        except Error as problem:
            raise self._reported(InvalidArgument, problem) from None
        if run_options is not None:
            _require_runnable(run_options)  # Another thread may have terminated it meanwhile.
        return outputs

    def _reported(self, kind: type[Error], problem: Error) -> Error:
        """Return the error to raise for a model that could not be compiled or run."""
        return catchable(kind, problem) if type(problem) is Error else problem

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


def _require_runnable(run_options: Any) -> None:
    if getattr(run_options, "terminate", False):
        raise catchable(Fail, "the run is terminated, because its RunOptions have the terminate flag set")
    if with_adapters and run_options in with_adapters:
        raise catchable(Fail, "the RunOptions have a LoRA adapter, which cannot be read; feed its tensors as inputs")
