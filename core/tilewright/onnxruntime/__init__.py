"""ONNX Runtime's Python interface, on models that tilewright compiles: `from tilewright import onnxruntime as ort`.

Nothing here imports the real package, except `patch.py`. If the real one is not installed, the patch offers the names
below in its place.
"""

from tilewright.onnxruntime.binding import IOBinding
from tilewright.onnxruntime.declarations import ModelMetadata, NodeArg
from tilewright.onnxruntime.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from tilewright.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilewright.onnxruntime.providers import get_all_providers, get_available_providers, get_device
from tilewright.onnxruntime.session import InferenceSession
from tilewright.onnxruntime.values import OrtValue

__version__ = get_version_string()
__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession", "ModelMetadata",
    "NodeArg", "OrtValue", "RunOptions", "SessionOptions", "disable_telemetry_events", "enable_telemetry_events",
    "get_all_providers", "get_available_providers", "get_device", "get_version_string", "preload_dlls",
    "set_default_logger_severity", "set_default_logger_verbosity", "set_seed",
]  # fmt: skip
