"""What ONNX Runtime sets for a whole process, and whether the real package is in this one."""

import sys
from types import ModuleType
from typing import Any

INTERFACE_VERSION = "1.32.0"
"""The release of ONNX Runtime whose interface this follows. Libraries compare it with the oldest that they can use."""

session_defaults: dict[str, Any] = {}
"""Options of `tw.compile` for every later session."""


def real_onnxruntime() -> ModuleType | None:
    """Return the real package, if the program has imported it."""
    module = sys.modules.get("onnxruntime")
    return module if hasattr(module, "__file__") and hasattr(module, "capi") else None


def set_seed(seed: int, /) -> None:
    """Make the random operators of later sessions repeatable."""
    session_defaults["seed"] = seed


def get_version_string() -> str:
    return INTERFACE_VERSION


def set_default_logger_severity(level: int, /) -> None:
    """Has no effect, since tilewright logs through Python's `logging`."""


def set_default_logger_verbosity(level: int, /) -> None:
    """Has no effect, since tilewright logs through Python's `logging`."""


def disable_telemetry_events() -> None:
    """Has no effect, since tilewright has no telemetry."""


def enable_telemetry_events() -> None:
    """Has no effect, since tilewright has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect, since the `cuda` target finds its own libraries."""
