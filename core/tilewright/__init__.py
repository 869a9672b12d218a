"""A tensor compiler: ONNX models and your own computes, to fast native code.

Names are imported when first used, so `import tilewright` loads neither onnx nor LLVM.
"""

import importlib
from typing import TYPE_CHECKING

from tilewright.errors import Error, LimitError
from tilewright.version import __version__ as __version__

if TYPE_CHECKING:
    from tilewright import ops
    from tilewright.compiler.kernels import build
    from tilewright.compiler.models import compile
    from tilewright.dispatch.backend import Backend
    from tilewright.dispatch.knobs import Choice, Config
    from tilewright.dispatch.plugins import hookimpl
    from tilewright.dispatch.registry import Registry
    from tilewright.dispatch.stages import Stages
    from tilewright.dispatch.template import Decline, Rule, Template, Variant, Workload
    from tilewright.graph import Graph
    from tilewright.ir.compute import compute, require, require_equal
    from tilewright.ir.dtype import DType
    from tilewright.ir.expr import Expr, const, equal, where
    from tilewright.ir.index import Index, dim
    from tilewright.ir.math import ceil, erf, exp, floor, log, maximum, minimum, round, sqrt, tanh
    from tilewright.ir.reduction import max, min, prod, reduce, reduce_axis, sum
    from tilewright.ir.scan import scan
    from tilewright.ir.serial import Steps
    from tilewright.ir.tensor import Tensor, constant, placeholder, size_from
    from tilewright.ir.tree import Block, Loop
    from tilewright.onnxruntime.patch import patch_onnxruntime
    from tilewright.onnxruntime.session import InferenceSession
    from tilewright.runtime.exported import load
    from tilewright.runtime.model import Kernel, Model
    from tilewright.schedule import Schedule, ScheduleError
    from tilewright.target import Target
    from tilewright.tools.exporting import export
    from tilewright.tools.kernel_library import export_kernels
    from tilewright.tools.tuning import tune


__all__ = [
    "Backend", "Block", "Choice", "Config", "DType", "Decline", "Error", "Expr", "Graph", "Index", "InferenceSession",
    "Kernel", "LimitError", "Loop", "Model", "Registry", "Rule", "Schedule", "ScheduleError", "Stages", "Steps",
    "Target", "Template", "Tensor", "Variant", "Workload", "build", "ceil", "compile", "compute", "const", "constant",
    "dim", "equal", "erf", "exp", "export", "export_kernels", "floor", "hookimpl", "load", "log", "max", "maximum",
    "min", "minimum", "ops", "patch_onnxruntime", "placeholder", "prod", "reduce", "reduce_axis", "require",
    "require_equal", "round", "scan", "size_from", "sqrt", "sum", "tanh", "tune", "where",
]  # fmt: skip

_MODULES = {
    "compiler.kernels": "build",
    "compiler.models": "compile",
    "dispatch.backend": "Backend",
    "dispatch.knobs": "Choice Config",
    "dispatch.plugins": "hookimpl",
    "dispatch.registry": "Registry",
    "dispatch.stages": "Stages",
    "dispatch.template": "Decline Rule Template Variant Workload",
    "tools.exporting": "export",
    "graph": "Graph",
    "ir.compute": "compute require require_equal",
    "ir.dtype": "DType",
    "ir.expr": "Expr const equal where",
    "ir.index": "Index dim",
    "ir.math": "ceil erf exp floor log maximum minimum round sqrt tanh",
    "ir.reduction": "max min prod reduce reduce_axis sum",
    "ir.scan": "scan",
    "ir.serial": "Steps",
    "ir.tensor": "Tensor constant placeholder size_from",
    "ir.tree": "Block Loop",
    "tools.kernel_library": "export_kernels",
    "onnxruntime.patch": "patch_onnxruntime",
    "onnxruntime.session": "InferenceSession",
    "runtime.exported": "load",
    "runtime.model": "Kernel Model",
    "schedule": "Schedule ScheduleError",
    "target": "Target",
    "tools.tuning": "tune",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("ops", "onnx", "onnxruntime"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _MODULES.items():
            if name in names.split():
                globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module 'tilewright' has no attribute '{name}'")

    def __dir__():
        return __all__
