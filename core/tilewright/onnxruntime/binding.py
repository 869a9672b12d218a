"""`IOBinding`: inputs and outputs that stay bound to a caller's memory from run to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.onnxruntime.errors import InvalidArgument, catchable
from tilewright.onnxruntime.values import (
    OrtValue,
    array_at,
    described,
    is_on_gpu,
    require_known_device,
    unwrapped,
    wrapped,
)
from tilewright.runtime.model import Out


class _Output(NamedTuple):
    device_type: str
    buffer: Any = None
    """The caller's memory, or None if each run is to allocate it."""

    @property
    def is_allocated_on_gpu(self) -> bool:
        return self.buffer is None and self.device_type == "cuda"


class IOBinding:
    """Bound memory is not copied. It is read and written at each run, so it must live as long as it is bound."""

    def __init__(self, session: Any) -> None:
        self._input_names = [each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())]
        self._output_names = [each.name for each in session.get_outputs()]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _Output] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._bind_input(name, arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._bind_input(name, array_at(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind_input(name, unwrapped(ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_known_device(device_type)
        if buffer_ptr is None:
            self._bind_output(name, _Output(device_type))
        elif element_type is None or shape is None:
            raise catchable(InvalidArgument, f"output '{name}' is bound to a pointer, so it needs a type and a shape")
        else:
            self._bind_output(name, _Output(device_type, array_at(device_type, element_type, shape, buffer_ptr)))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        buffer = unwrapped(ortvalue)
        self._bind_output(name, _Output("cuda" if is_on_gpu(buffer) else "cpu", buffer))

    def get_outputs(self) -> list[Any]:
        """Return an `OrtValue` for each bound output, in the order in which they were first bound."""
        return [wrapped(self._results.get(name, output.buffer)) for name, output in self._outputs.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = [OrtValue(self._results.get(name, output.buffer)).numpy() for name, output in self._outputs.items()]
        return [value.copy() if isinstance(value, np.ndarray) else value for value in values]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Has nothing to do, since a run waits for the device before it reads a caller's memory."""

    def synchronize_outputs(self) -> None:
        """Has nothing to do, since a run returns only when its outputs are written."""

    def run_by(self, execute: Callable[[Mapping[str, Any], Out], dict[str, Any]]) -> None:
        """Run a model on what is bound. `execute` takes inputs and `out`, as `Model.run` does."""
        if not self._outputs:
            raise catchable(InvalidArgument, "no output is bound; call bind_output for each one that you want")
        buffers = {name: output.buffer for name, output in self._outputs.items() if output.buffer is not None}
        to_allocate_on_gpu = [name for name, output in self._outputs.items() if output.is_allocated_on_gpu]
        if not to_allocate_on_gpu:
            in_place = {name: buffer for name, buffer in buffers.items() if self._can_write_directly(buffer)}
            results = execute(self._inputs, in_place)
        elif any(map(is_on_gpu, buffers.values())):
            raise catchable(
                InvalidArgument,
                f"output '{to_allocate_on_gpu[0]}' is bound to the GPU with no buffer, while others have one there; "
                "give a buffer to all of them, or to none",
            )
        else:
            in_place = {}
            results = execute(self._inputs, "device")
            for name, output in self._outputs.items():
                if output.device_type == "cpu":
                    results[name] = OrtValue(results[name]).numpy()
        copied = {name: buffer for name, buffer in buffers.items() if name not in in_place}
        for name, buffer in copied.items():
            if not isinstance(results[name], np.ndarray) or described(buffer) != described(results[name]):
                problem = f"output '{name}' is bound to {described(buffer)}, which its value does not fit"
                raise catchable(InvalidArgument, problem)
        for name, buffer in copied.items():
            buffer[...] = results[name]
        self._results = {name: buffers.get(name, results[name]) for name in self._outputs}

    def _can_write_directly(self, buffer: Any) -> bool:
        """Kernels must not overwrite an input that they still read, so such an output is copied there afterwards."""
        if is_on_gpu(buffer):
            return True
        inputs = (value for value in self._inputs.values() if isinstance(value, np.ndarray))
        return buffer.flags.aligned and not any(np.may_share_memory(buffer, value) for value in inputs)

    def _bind_input(self, name: str, value: Any) -> None:
        if name not in self._input_names:
            known = ", ".join(self._input_names)
            raise catchable(InvalidArgument, f"the model has no input {name!r}; its inputs are {known}")
        self._inputs[name] = value

    def _bind_output(self, name: str, output: _Output) -> None:
        if name not in self._output_names:
            known = ", ".join(self._output_names)
            raise catchable(InvalidArgument, f"the model has no output {name!r}; its outputs are {known}")
        self._outputs[name] = output
        self._results.pop(name, None)
