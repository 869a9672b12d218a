"""ONNX's Backend API. The module itself serves as the backend, as ONNX's test runner expects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tilewright.compiler.models import compile
from tilewright.errors import Error
from tilewright.onnx.limits import NEWEST_OPSET
from tilewright.runtime.model import Model

_TARGETS = {"CPU": "cpu", "CUDA": "cuda"}
_TOLERANCES = ("rtol", "atol")
"""ONNX's runner hands its own options to `prepare` as well."""


class BackendRep(base.BackendRep):
    """A compiled model, as ONNX's Backend API presents one."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on arrays in the graph's order or by name. The outputs can be indexed by position or by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(self.model.inputs):
                raise Error(f"the model takes {len(self.model.inputs)} inputs, got {len(arrays)}: {self.model}")
            inputs = {info.name: array for info, array in zip(self.model.inputs, arrays, strict=True)}
        outputs = self.model.run(inputs, **kwargs)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Compile a model. `device` is "CPU", "CUDA" or "CUDA:1", and other options are those of `tw.compile`."""
        kind, _, number = device.partition(":")
        if kind not in _TARGETS:
            raise Error(f"the device must be CPU or CUDA, got '{device}'; choose any other with target=")
        options = {key: value for key, value in kwargs.items() if key not in _TOLERANCES}
        options |= {"device": number} if number and kind != "CPU" else {}
        return BackendRep(compile(model, options.pop("target", _TARGETS[kind]), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Compile and run a single node. `opset_version` is the newest one by default."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise Error(f"the node takes {len(names)} inputs, got {len(inputs)}")
        pairs = inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs, strict=True)
        feeds = {name: np.asarray(value) for name, value in pairs}
        infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.pop("opset_version", min(onnx.defs.onnx_opset_version(), NEWEST_OPSET))
        graph = helper.make_graph([node], "node", infos, outputs)
        return cls.run_model(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), feeds, device, **kwargs
        )

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether a model can be run on that device now."""
        if device.partition(":")[0] == "CPU":
            return True
        try:
            cls.run_node(helper.make_node("Relu", ["x"], ["y"]), [np.zeros(1, np.float32)], device)
        except Error:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
supports_device = Backend.supports_device
run_model = Backend.run_model
run_node = Backend.run_node
