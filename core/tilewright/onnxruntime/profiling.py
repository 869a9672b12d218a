"""Records a session's runs in Chrome's trace format, as ONNX Runtime's `enable_profiling` does."""

import json
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.model import Model, Out


class Profiler:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start_ns % 10**9:09}.json"
        self._events: list[dict[str, Any]] = []

    def run(self, model: Model, inputs: Mapping[str, Any], out: Out) -> dict[str, Any]:
        """Run a model, and record the run and its kernels. Only a kernel's duration is measured, and not its start."""
        start = self._microseconds()
        outputs, kernels = model.execute(inputs, out, is_timed=model.has_clock)
        self._record("Session", "model_run", start, self._microseconds() - start, {})
        for kernel in kernels:
            duration = kernel.seconds * 1e6
            details = {"op_name": kernel.label, "kernel": kernel.kernel, "provider": model.target}
            self._record("Node", f"{kernel.label}_kernel_time", start, duration, details)
            start += duration
        return outputs

    def write(self) -> str:
        """Write the trace, and return its path."""
        try:
            Path(self._path).write_text(json.dumps(self._events, indent=1))
        except OSError as problem:
            raise Error(f"{self._path}: {problem.strerror}; choose another profile_file_prefix") from None
        return self._path

    def _microseconds(self) -> float:
        return (time.time_ns() - self.start_ns) / 1e3

    def _record(self, category: str, name: str, start: float, duration: float, details: dict[str, str]) -> None:
        thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
        event = {"cat": category, "name": name, "ph": "X", "ts": round(start), "dur": round(duration), "args": details}
        self._events.append(event | thread)
