"""`Model` and `Kernel`: what users call. They check every argument, so that generated code need not."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, Self

import numpy as np

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime.defaults import overrides, with_defaults
from tilewright.runtime.device import Device, DeviceArray
from tilewright.runtime.plan import SEED_INPUT, Signature, TensorInfo
from tilewright.runtime.randomness import RandomStream
from tilewright.runtime.sizes import Known, Sizes
from tilewright.target import host

Outputs = Callable[[Sizes], Sequence[Any]]
"""Gives the arrays to write the outputs to, the same at each call; None for one whose shape is yet to be counted."""
Out = Mapping[str, Any] | Literal["device"] | None


class KernelTime(NamedTuple):
    label: str
    """The nodes that the kernel computes."""
    kernel: str
    seconds: float


class Executable:
    """A model that is loaded on a device."""

    device: Device | None = None
    """What it runs on, unless that is this machine's processor."""

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        """All arrays are contiguous, aligned and of the right shape and dtype. Several threads may call at once."""
        raise Error("the target's executable has no method 'run'; its plugin must define one")

    def profile(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> list[KernelTime]:
        """Do as `run` does, and return the time of each launch that ran. One in a loop has the sum of its times."""
        raise Error("this target has no clock for single kernels; time the whole of run instead")

    def keep(self, array: Array) -> Any:
        """Put an array where kernels can update it in place from run to run. The caller no longer uses its own."""
        return array

    def fetch(self, kept: Any) -> Array:
        """Return the values of what `keep` gave, or of an array that a run left on the device."""
        return np.asarray(kept)


class Model:
    """A compiled model. It may be run from several threads at once, and in a forked child."""

    def __init__(self, signature: Signature, executable: Executable, target: str, threads: int) -> None:
        self.inputs: tuple[TensorInfo, ...] = signature.given_inputs
        self.optional_inputs: tuple[TensorInfo, ...] = signature.provisos.optional_inputs
        """The inputs that have default values, and that a run may feed as well."""
        self.outputs: tuple[TensorInfo, ...] = signature.outputs
        self.target = target
        self.threads = threads
        executable = with_defaults(executable, Executable)
        self._device = with_defaults(executable.device, Device)
        self.device: str = host.processor_name() if executable.device is None else self._device.name
        """The name of what it runs on."""
        self.has_clock = overrides(executable, Executable, "profile")
        """Whether `profile` works."""
        self._names = {info.name for info in self.inputs}
        self._output_names = [info.name for info in self.outputs]
        self.signature = signature
        self.executable = executable
        self.random_stream = RandomStream()
        """Seeds the runs. A model that runs through other models gives each of those this same object."""
        self._is_random = signature.is_random
        self._sizes = functools.lru_cache(maxsize=64)(
            lambda known, *shapes: Sizes.of_inputs(signature, *shapes, known=known)
        )

    def run(self, inputs: Mapping[str, Any], out: Out = None) -> dict[str, Any]:
        """Map each input's name to a NumPy array or a DLPack tensor, and get each output by name, in order.

        Inputs are only read. Outputs are new arrays, except those that `out` supplies by name. On a target that
        takes arrays on its device, those serve as either, and `out="device"` leaves all the outputs there.
        """
        return self.execute(inputs, out)[0]

    def profile(self, inputs: Mapping[str, Any], out: Out = None) -> list[KernelTime]:
        """Run once, and return the time of each kernel by the device's own clock."""
        return self.execute(inputs, out, is_timed=True)[1]

    def reseed(self, seed: int | None) -> None:
        """Start the sequence of random values again, as if the model had just been compiled with this seed."""
        self.random_stream.restart(seed)

    def state(self, capacity: int | None = None, initial: Mapping[str, Any] | None = None) -> Any:
        """Start a conversation or a stream, for a model that was compiled with `state=`."""
        raise Error("this model has no state; compile it with state={'name of an input': 'name of an output'}")

    def checked_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the inputs in order, as contiguous arrays of the right dtypes."""
        self._require_names(inputs)
        return {info.name: self._input(info, inputs[info.name]) for info in self.inputs}

    def fetch(self, value: Any) -> Array:
        """Return an array on this machine with the values of one that may be on the model's device."""
        return value if isinstance(value, np.ndarray) else self.executable.fetch(self._array(value, "a state"))

    def execute(
        self,
        inputs: Mapping[str, Any],
        out: Out,
        *,
        is_timed: bool = False,
        known: Known = (),
        starting: Callable[[], None] | None = None,
        drawn: tuple[int, int] | None = None,
    ) -> tuple[dict[str, Any], list[KernelTime]]:
        """Return the outputs, and each kernel's time if asked.

        `starting` is called once the arguments are accepted. `drawn` is the run's place in the random stream, if the
        caller has taken one already.
        """
        if is_timed and not self.has_clock:
            raise Error(f"target '{self.target}' has no clock for single kernels; time the whole of run instead")
        self._require_names(inputs)
        arrays = [self._input(info, inputs[info.name]) for info in self.inputs]
        stays = isinstance(out, str) and out == "device" and overrides(self._device, Device, "adopt")
        given = {} if out is None or stays else self._given_outputs(out, arrays)
        results: list[Any] = [None] * len(self.outputs)

        def outputs(sizes: Sizes) -> list[Array | None]:
            for n, shape in enumerate(sizes.output_shapes):
                if results[n] is None and shape is not None:
                    info = self.outputs[n]
                    buffer = self._device.new_array(shape, info.dtype) if stays else given.get(info.name)
                    results[n] = new_output(info, shape, buffer)
            return results

        sizes = self._sizes(known, *[array.shape for array in arrays])
        if starting is not None:
            outputs(sizes)
            starting()
        if self._is_random:
            arrays.append(np.array(drawn or self.random_stream.next_run(), SEED_INPUT.dtype.numpy))
        times = []
        if is_timed:
            times = self.executable.profile(arrays, sizes, outputs)
        else:
            self.executable.run(arrays, sizes, outputs)
        if out is not None:
            results = [result.value if isinstance(result, DeviceArray) else result for result in results]
        return dict(zip(self._output_names, results, strict=False)), times

    def _require_names(self, inputs: Mapping[str, Any]) -> None:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise Error(f"run takes a dict of inputs by name, not {type(inputs).__name__}; {self._expected()}")
        if inputs.keys() != self._names:
            problems = [f"input '{info.name}' is missing" for info in self.inputs if info.name not in inputs]
            problems += [f"the model has no input {name!r}" for name in inputs if name not in self._names]
            raise Error(f"{', and '.join(problems)}; {self._expected()}")

    def _array(self, value: Any, what: str) -> Any:
        found = value if isinstance(value, DeviceArray) else self._device.adopt(value, what)
        return as_array(value, what) if found is None else found

    def _input(self, info: TensorInfo, value: Any) -> Any:
        array = value if type(value) is np.ndarray else self._array(value, f"input '{info.name}'")
        dtype = info.dtype.numpy
        is_ours = type(array) is not np.ndarray and isinstance(array, DeviceArray)
        if array.dtype == dtype and (is_ours or ((flags := array.flags).c_contiguous and flags.aligned)):
            return array
        if is_ours or array.dtype.name != dtype.name:
            advice = "convert it" if is_ours else f"convert it with .astype('{dtype}')"
            raise Error(f"input '{info.name}' must be {info.dtype}, got {array.dtype}; {advice}")
        return np.array(array, dtype, order="C")

    def _expected(self) -> str:
        return f"the model takes {', '.join(map(str, self.inputs)) or 'no inputs'}"

    def _given_outputs(self, out: object, inputs: list[Any]) -> dict[str, Any]:
        names = self._output_names
        if isinstance(out, str) and out == "device":
            raise Error(f"target '{self.target}' cannot leave outputs on its device; leave out out=")
        if not isinstance(out, Mapping):
            raise Error(f"out must be a dict of arrays by name; the outputs are {', '.join(names)}")
        given: dict[str, Any] = {}
        for name, value in out.items():
            if name not in names:
                raise Error(f"out: the model has no output {name!r}; its outputs are {', '.join(names)}")
            array = self._array(value, f"out['{name}']")
            if not (array.is_writable if isinstance(array, DeviceArray) else array.flags.carray):
                raise Error(f"out['{name}'] must be writable, aligned and C-contiguous")
            if any(_overlap(array, other) for other in (*inputs, *given.values())):
                raise Error(f"out['{name}'] overlaps an input or another output; give it memory of its own")
            given[name] = array
        return given

    def __copy__(self) -> Self:
        """A model never changes and any thread may run it, so it serves as its own copy."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise Error(
            "a compiled model or kernel cannot be pickled, because it holds machine code that is loaded in this "
            "process. Make it again in the other process, where the cache makes tw.compile quick; or save it with "
            "tw.export, and open it with tw.load. On a CPU, a forked child may use its parent's"
        )

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, infos)) for infos in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}) on {self.target}>"


class Kernel:
    """A built compute or schedule. Call it with an array per input; it returns the output, or a tuple of them."""

    def __init__(self, model: Model, *, returns_tuple: bool) -> None:
        self._model = model
        self._returns_tuple = returns_tuple

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        inputs = self._model.inputs
        outputs = self._model.outputs
        if len(arrays) != len(inputs):
            raise Error(f"the kernel takes {len(inputs)} arrays ({', '.join(map(str, inputs))}), got {len(arrays)}")
        feeds = {info.name: array for info, array in zip(inputs, arrays, strict=True)}
        if out is not None and not isinstance(out, str):
            buffers = out if isinstance(out, tuple | list) else [out]
            if len(buffers) != len(outputs):
                raise Error(f"out needs {len(outputs)} arrays ({', '.join(map(str, outputs))}), got {len(buffers)}")
            out = {info.name: buffer for info, buffer in zip(outputs, buffers, strict=True)}
        results = self._model.run(feeds, out)
        return tuple(results.values()) if self._returns_tuple else next(iter(results.values()))


def as_array(value: Any, what: str) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise Error(f"{what} must be a NumPy array or support DLPack, got {type(value).__name__}")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as problem:
        raise Error(f"{what} cannot be read through DLPack: {problem}") from None


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, DeviceArray) or isinstance(b, DeviceArray):
        return isinstance(a, DeviceArray) and isinstance(b, DeviceArray) and a.overlaps(b)
    return bool(np.may_share_memory(a, b))


def new_output(info: TensorInfo, shape: tuple[int, ...], given: Any) -> Any:
    if given is None:
        size = math.prod(shape) * info.dtype.bytes
        try:
            if size <= host.memory_bytes():
                return np.empty(shape, info.dtype.numpy)
        except (MemoryError, ValueError):
            pass
        raise Error(host.too_large(size, f"output '{info.name}' of shape {list(shape)}"))
    if given.shape != shape or given.dtype != info.dtype.numpy:
        raise Error(f"out['{info.name}'] must be {info.dtype}{list(shape)}, got {given.dtype}{list(given.shape)}")
    return given
