"""The part of a session that compiles and runs its model.

Libraries derive their own classes from `InferenceSession`, with private names of their own. So a session keeps all its
state here, under the one private name that ONNX Runtime uses for the same purpose.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tilewright.errors import Error
from tilewright.onnxruntime.declarations import NodeArg, as_shown
from tilewright.onnxruntime.errors import Fail, InvalidArgument, NoSuchFile, catchable
from tilewright.onnxruntime.feeds import FeedConverter
from tilewright.onnxruntime.loading import config_entry, load
from tilewright.onnxruntime.profiling import Profiler
from tilewright.onnxruntime.providers import CPU, Providers, implied_options
from tilewright.onnxruntime.real_options import has_adapter
from tilewright.runtime.model import Out


class Engine:
    def __init__(
        self, source: Any, options: Any, providers: Providers, compile_options: Mapping[str, Any], logs_errors: bool
    ) -> None:
        """`source` is the model as the caller gave it, and `options` are its `SessionOptions`."""
        self.source = source
        self.options = options
        self.providers = providers
        self.compile_options = compile_options
        self._logs_errors = logs_errors
        self.profiler = Profiler(options.profile_file_prefix) if getattr(options, "enable_profiling", False) else None
        self.profiling_start_ns = 0 if self.profiler is None else self.profiler.start_ns
        try:
            self._require_no_fallback_if_forbidden()
            self.model, declared = load(source, options, {**implied_options(providers), **compile_options})
        except Error as problem:
            is_missing = isinstance(source, str | os.PathLike) and not os.path.exists(source)
            raise self._reported(NoSuchFile if is_missing else Fail, problem) from None
        axes = {axis for each in declared.inputs for axis in each.shape or () if isinstance(axis, str)}
        self.metadata = declared.metadata
        self.inputs = as_shown(declared.inputs, self.model.inputs, set())
        self.outputs = as_shown(declared.outputs, self.model.outputs, axes)
        self.overridable_initializers = [
            NodeArg(each.name, each.type, [*(each.shape or ())]) for each in declared.overridable_initializers
        ]
        self._output_names = frozenset(each.name for each in self.outputs)
        scalars = [each.name for each in (*declared.inputs, *declared.overridable_initializers) if each.shape == ()]
        self._feeds = FeedConverter([*self.inputs, *self.overridable_initializers], scalars)

    def with_providers(self, providers: Providers) -> Engine:
        """Return this engine, or a new one if these providers differ. That reads and compiles the model again."""
        if [*providers.items()] == [*self.providers.items()]:
            return self
        return Engine(self.source, self.options, providers, self.compile_options, self._logs_errors)

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any) -> list[Any]:
        if not names:
            return [*self.execute(feeds, None, run_options).values()]
        if not self._output_names.issuperset(names):
            unknown = next(name for name in names if name not in self._output_names)
            known = ", ".join(each.name for each in self.outputs)
            raise catchable(InvalidArgument, f"the model has no output {unknown!r}; its outputs are {known}")
        outputs = self.execute(feeds, None, run_options)
        return [outputs[name] for name in names]

    def execute(self, feeds: Mapping[str, Any], out: Out, run_options: Any) -> dict[str, Any]:
        """Return all the outputs by name. `out` is as for `Model.run`."""
        if run_options is not None:
            _require_runnable(run_options)
            if has_adapter(run_options):
                raise catchable(Fail, "the RunOptions' LoRA adapter cannot be read; feed its tensors as inputs")
        try:
            feeds = self._feeds.converted(feeds)
            profiler = self.profiler
            outputs = self.model.run(feeds, out) if profiler is None else profiler.run(self.model, feeds, out)
        except Error as problem:
            raise self._reported(InvalidArgument, problem) from None
        if run_options is not None:
            _require_runnable(run_options)  # Another thread may have terminated it meanwhile.
        return outputs

    def _require_no_fallback_if_forbidden(self) -> None:
        is_on_cpu = next(iter(self.providers)) == CPU and "target" not in self.compile_options
        if is_on_cpu and config_entry(self.options, "session.disable_cpu_ep_fallback") == "1":
            raise Error("session.disable_cpu_ep_fallback is set, but no other provider is available")

    def _reported(self, kind: type[Error], problem: Error) -> Error:
        """Return the error to raise for a model that could not be compiled or run."""
        if self._logs_errors:
            logging.getLogger("tilewright").error("tilewright, in place of ONNX Runtime: %s", problem)
        return catchable(kind, problem) if type(problem) is Error else problem

    def is_webgpu_graph_capture_enabled(self) -> NoReturn:
        """This is the first thing that the real `IOBinding` asks of a session's engine, outside the patch."""
        raise Error("this session runs on tilewright; call its io_binding(), or use tw.patch_onnxruntime()")


def _require_runnable(run_options: Any) -> None:
    if getattr(run_options, "terminate", False):
        raise catchable(Fail, "the run is terminated, because its RunOptions have the terminate flag set")
