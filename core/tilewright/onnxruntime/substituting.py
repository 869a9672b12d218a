"""Offers our own interface under the name `onnxruntime`, where the real package is not installed."""

import contextlib
import functools
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from tilewright.onnxruntime.errors import Fail, InvalidArgument, NoSuchFile

_NEVER_RAISED = (
    "EPFail", "EngineError", "InvalidGraph", "InvalidProtobuf", "ModelLoaded", "NoModel", "NotFound", "NotImplemented",
    "RuntimeException",
)  # fmt: skip
"""ONNX Runtime's other errors, which libraries import in order to catch them."""
_INNER_MODULES = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")
"""The modules of `onnxruntime.capi` from which libraries import."""


def substitute(session_class: type, changes: contextlib.ExitStack) -> None:
    """Make `onnxruntime` importable, until `changes` is closed."""
    for name, module in _modules(session_class).items():
        if name in sys.modules:
            changes.callback(sys.modules.__setitem__, name, sys.modules[name])
        else:
            changes.callback(sys.modules.pop, name, None)
        sys.modules[name] = module


@functools.cache
def _modules(session_class: type) -> dict[str, ModuleType]:
    """They are made once, since a library that was imported under one patch keeps them under the next."""
    interface = sys.modules[__package__]
    public = {name: getattr(interface, name) for name in interface.__all__} | {"InferenceSession": session_class}
    errors: dict[str, type] = {kind.__name__: kind for kind in (Fail, InvalidArgument, NoSuchFile)}
    errors |= {name: type(name, (Exception,), {}) for name in _NEVER_RAISED}
    inner = {name: _module(f"onnxruntime.capi.{name}", public | errors) for name in _INNER_MODULES}
    capi = _module("onnxruntime.capi", inner)
    top = _module("onnxruntime", public | {"capi": capi, "__version__": interface.__version__})
    return {module.__name__: module for module in (top, capi, *inner.values())}


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    def missing(member: str) -> Any:
        raise AttributeError(f"{name} is not installed, and what tilewright offers in its place has no '{member}'")

    module = ModuleType(name, "Part of ONNX Runtime's interface, from tw.patch_onnxruntime().")
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __spec__=spec, __path__=[], __getattr__=missing)
    return module
