"""State: tensors that live from one run to the next, such as a conversation's key-value cache.

A model that is compiled with `state=` holds none itself. Each conversation or stream makes its own `State`, and runs
through that. A tensor that the compiler updates in place stays where the kernels run, with room to grow. Any other is
simply an output of one run that becomes an input of the next.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tilewright.errors import Error
from tilewright.ir.index import Dim
from tilewright.ir.tensor import Array
from tilewright.runtime.model import Executable, KernelTime, Model, Out, Outputs, as_array
from tilewright.runtime.native import NativeExecutable, Resident
from tilewright.runtime.plan import Signature, TensorInfo
from tilewright.runtime.sizes import Sizes
from tilewright.runtime.state_buffers import GrowingBuffer, zeros

_FIRST_CAPACITY = 64


class StatefulModel(Model):
    """A compiled model whose runs go through a `State`. `inputs` and `outputs` leave out the state's tensors."""

    def __init__(self, inner: Model, pairs: Sequence[tuple[str, str]]) -> None:
        self.inner = inner
        self.pairs = dict(pairs)
        inputs = tuple(info for info in inner.inputs if info.name not in self.pairs)
        outputs = tuple(info for info in inner.outputs if info.name not in self.pairs.values())
        super().__init__(Signature(inputs, outputs), inner.executable, inner.target, inner.threads)
        self.random_stream = inner.random_stream
        self.device = inner.device
        self.has_clock = inner.has_clock
        stored = {info.name: info for info in inner.inputs if info.name in self.pairs}
        in_place = inner.signature.state
        self.growing = {x.name: GrowingBuffer(x, stored[x.name]) for x in in_place if x.axis is not None}
        self.overwritten = [x.name for x in in_place if x.axis is None]
        self.state_infos = stored | {name: buffer.shown for name, buffer in self.growing.items()}
        """Each tensor of the state, as the model describes it."""
        self.next_lengths = {(x.kept.length_dim, x.kept.next_length) for x in self.growing.values()}
        """The size that stands for each length, with what a run makes of it."""

    def state(self, capacity: int | None = None, initial: Mapping[str, Any] | None = None) -> State:
        return State(self, capacity, initial or {})

    def execute(self, inputs: Mapping[str, Any], out: Out, **options: Any) -> NoReturn:
        raise Error("this model has state, which each conversation or stream keeps; use model.state().run(inputs)")


class CopyingBack(Executable):
    """Runs a model with state on an interpreter, which gives each update as one more output."""

    def __init__(self, interpreter: Executable, updated_inputs: Sequence[int]) -> None:
        self._interpreter = interpreter
        self._updated_inputs = updated_inputs

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        updates = [np.empty_like(inputs[position]) for position in self._updated_inputs]
        self._interpreter.run(inputs, sizes, lambda sizes: [*outputs(sizes), *updates])
        for position, update in zip(self._updated_inputs, updates, strict=True):
            inputs[position][...] = update


def checked_pairs(state: object) -> tuple[tuple[str, str], ...]:
    """The `state=` of a compile, as pairs of an input's name and an output's."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for pair in state.items() for name in pair):
        raise Error(f"state must be a dict from the name of an input to that of an output, got {state!r}")
    if len(set(state.values())) < len(state):
        raise Error("state: each input needs an output of its own")
    return tuple(state.items())


def require_pairs(signature: Signature, pairs: Sequence[tuple[str, str]]) -> None:
    """Refuse state that the model does not have, or whose output could not be its next input."""
    inputs = {info.name: info for info in signature.inputs}
    outputs = {info.name: info for info in signature.outputs}
    for past, present in pairs:
        for kind, name, infos in (("input", past, inputs), ("output", present, outputs)):
            if name not in infos:
                raise Error(f"state: the model has no {kind} '{name}'; its {kind}s are {', '.join(infos)}")
        if outputs[present].dtype not in (None, inputs[past].dtype):
            raise Error(f"state: output {outputs[present]} cannot be the next value of input {inputs[past]}")


class State:
    """What one conversation or stream keeps between runs. Calls from several threads take turns."""

    def __init__(self, model: StatefulModel, capacity: int | None, initial: Mapping[str, Any]) -> None:
        if capacity is not None and (isinstance(capacity, bool) or not hasattr(capacity, "__index__") or capacity < 1):
            raise Error(f"capacity must be a positive whole number, or None to grow as needed; got {capacity!r}")
        self._model = model
        self._inner = model.inner
        self._capacity = None if capacity is None else int(capacity)
        self._infos = model.state_infos
        self._growing = model.growing
        self._lock = threading.RLock()
        self.reset(initial)

    @property
    def length(self) -> int:
        """How many positions the longest of the tensors that grow in place holds."""
        return max(self._lengths.values(), default=0)

    def reset(self, initial: Mapping[str, Any] | None = None) -> None:
        """Start again: from these arrays by name, and otherwise from zeros, with no positions where a tensor grows."""
        if not isinstance(initial, Mapping | None):
            raise Error(f"initial must be a dict of arrays by name, got {type(initial).__name__}")
        arrays = {name: self._checked(name, value) for name, value in (initial or {}).items()}
        lengths = {name: arrays[name].shape[x.axis] if name in arrays else 0 for name, x in self._growing.items()}
        self._require_room(max(lengths.values(), default=0))
        with self._lock:
            self._initial = arrays
            """What the user gave, until the first run shows the other sizes and the tensors are made."""
            self._memory: _Memory | None = None
            self._lengths: dict[Any, int] = lengths
            """By each tensor's name until the first run, and from then on by the size that stands for its length."""
            self._is_half_written = False

    def rewind(self, length: int) -> None:
        """Keep only the first `length` positions."""
        with self._lock:
            if len(self._growing) < len(self._infos):
                other = min(self._infos.keys() - self._growing.keys())
                raise Error(f"state '{other}' is not only appended to, so it cannot be rewound; use reset")
            if not hasattr(length, "__index__") or not 0 <= length <= self.length:
                raise Error(f"rewind takes a length from 0 to {self.length}, got {length!r}")
            self._lengths = {key: min(own, int(length)) for key, own in self._lengths.items()}

    def run(self, inputs: Mapping[str, Any], out: Out = None) -> dict[str, Any]:
        """As `Model.run`, without the state's own inputs and outputs. The state moves on only if the run succeeds."""
        return self._run(inputs, out, is_timed=False)[0]

    def profile(self, inputs: Mapping[str, Any], out: Out = None) -> list[KernelTime]:
        """Run once, and return the time of each kernel."""
        return self._run(inputs, out, is_timed=True)[1]

    def __getitem__(self, name: str) -> Array:
        """A copy of a tensor as the next run would read it, by the name of its input."""
        with self._lock:
            self._require_known(name)
            self._require_whole()
            if self._memory is None:
                if name not in self._initial:
                    raise Error(f"state '{name}' has no shape until the first run; give it an initial value")
                return np.array(self._initial_value(name))
            array = self._inner.fetch(self._memory.tensors[name])
            if (buffer := self._growing.get(name)) is None:
                return np.array(array)
            return buffer.read(array, self._lengths[buffer.kept.length_dim])

    def __reduce__(self) -> NoReturn:
        raise Error("a state cannot be pickled or copied; read its tensors by name, and pass them as initial=")

    def _run(self, inputs: Mapping[str, Any], out: Out, *, is_timed: bool) -> tuple[dict[str, Any], list[KernelTime]]:
        """Decoding spends its time in Python here, so nothing on the usual path goes through every tensor."""
        model = self._model
        arrays = model.checked_inputs(inputs)
        if isinstance(out, Mapping) and (own := out.keys() & model.pairs.values()):
            raise Error(f"out: output '{min(own)}' goes into the state; read it from there after the run")
        shown = _sizes_shown_by([(info, arrays[info.name]) for info in model.inputs])
        with self._lock:
            self._require_whole()
            memory = self._memory
            if memory is None:
                starts = self._first_tensors(shown)
                lengths = self._first_lengths()
                own_sizes = _sizes_shown_by([(self._infos[name], start) for name, start in starts.items()])
            else:
                lengths = self._lengths
                own_sizes = memory.sizes
            sizes = Sizes(self._inner.signature, own_sizes | shown | lengths, {})
            next_lengths = _next_lengths(model, sizes)
            needed = max(next_lengths.values(), default=0)
            self._require_room(needed)
            if memory is None:
                memory = self._first_memory(starts, needed)
            elif needed > memory.capacity:
                memory = self._larger_memory(memory, needed)

            if memory.resident is not None:
                known = (*memory.sizes.items(), *lengths.items())
                results, times = memory.resident.execute(arrays, out, is_timed=is_timed, known=known)
            else:
                results, times = self._inner.execute(
                    arrays | memory.tensors, out, is_timed=is_timed, known=(*lengths.items(),), starting=self._starting
                )
                fed_back = {name: results.pop(output) for name, output in model.pairs.items() if output in results}
                memory = _Memory(model, memory.tensors | fed_back, memory.capacity) if fed_back else memory
            self._memory = memory
            self._lengths = next_lengths
            self._initial = {}
            self._is_half_written = False
            return results, times

    def _starting(self) -> None:
        """Appending leaves the old positions as they are, but a run that overwrites some must finish."""
        self._is_half_written = self._memory is not None and bool(self._model.overwritten)

    def _initial_value(self, name: str) -> Array:
        """What the user gave, less any positions that have since been rewound."""
        array = self._initial[name]
        if name not in self._growing:
            return array
        return array[(*[slice(None)] * self._growing[name].axis, slice(self._lengths[name]))]

    def _first_tensors(self, shown: dict[Dim, int]) -> dict[str, Array]:
        """The starting values. Their open sizes come from the first inputs and the initial values, or else are 0."""
        sizes = _sizes_shown_by([(self._infos[name], array) for name, array in self._initial.items()]) | shown
        tensors = {}
        for name, info in self._infos.items():
            if name in self._initial:
                tensors[name] = np.array(self._initial_value(name))
                continue
            unknown = {open_size: 0 for _, open_size in info.open_axes if open_size not in sizes}
            no_positions = {self._growing[name].kept.length_dim: 0} if name in self._growing else {}
            shape = Sizes(self._inner.signature, sizes | unknown | no_positions, {}).shape(info.shape)
            if shape is None:
                raise Error(f"the inputs do not show the shape of state {info}; give it an initial value")
            tensors[name] = zeros([info], [shape])[0]
        return tensors

    def _first_lengths(self) -> dict[Dim, int]:
        """The value of each size that stands for a length. Tensors that share one must be equally long."""
        known: dict[Dim, int] = {}
        for name, buffer in self._growing.items():
            length = buffer.kept.length_dim
            if known.setdefault(length, self._lengths[name]) != self._lengths[name]:
                raise Error(
                    f"state '{name}' has {self._lengths[name]} positions, and another whose length is also "
                    f"'{length.name}' has {known[length]}; give them initial values of the same length"
                )
        return known

    def _first_memory(self, starts: dict[str, Array], needed: int) -> _Memory:
        capacity = self._capacity or max(2 * needed, _FIRST_CAPACITY)
        buffers = self._new_buffers({name: starts[name].shape for name in self._growing}, capacity)
        for name, buffer in buffers.items():
            self._growing[name].write(buffer, starts[name])
        in_place = buffers | {name: starts[name] for name in self._model.overwritten}
        return _Memory(self._model, starts | self._kept(in_place), capacity)

    def _larger_memory(self, memory: _Memory, needed: int) -> _Memory:
        """The tensors, with those that grow moved to larger memory. All have the same capacity."""
        shapes = {name: memory.tensors[name].shape[: len(self._infos[name].shape)] for name in self._growing}
        buffers = self._new_buffers(shapes, 2 * needed)
        for name, buffer in buffers.items():
            growing = self._growing[name]
            growing.copy(self._inner.fetch(memory.tensors[name]), buffer, self._lengths[growing.kept.length_dim])
        return _Memory(self._model, memory.tensors | self._kept(buffers), 2 * needed)

    def _new_buffers(self, shapes: Mapping[str, Sequence[int]], capacity: int) -> dict[str, Array]:
        """Zeros for each tensor that grows, given its shape on the other axes."""
        larger = [buffer.shape_for(shapes[name], capacity) for name, buffer in self._growing.items()]
        return dict(zip(self._growing, zeros([x.stored for x in self._growing.values()], larger), strict=True))

    def _kept(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        return {name: self._inner.executable.keep(array) for name, array in arrays.items()}

    def _checked(self, name: str, value: Any) -> Array:
        self._require_known(name)
        info, array = self._infos[name], as_array(value, f"state '{name}'")
        sizes = zip(info.shape, array.shape, strict=False)
        has_fixed_sizes = all(size == given for size, given in sizes if isinstance(size, int))
        if array.dtype.name != info.dtype.numpy.name or array.ndim != len(info.shape) or not has_fixed_sizes:
            raise Error(f"state {info} cannot start as {array.dtype}{list(array.shape)}")
        return np.array(array, info.dtype.numpy, order="C")

    def _require_known(self, name: str) -> None:
        if name not in self._infos:
            raise Error(f"the model has no state {name!r}; its state is {', '.join(self._infos)}")

    def _require_room(self, needed: int) -> None:
        if self._capacity is not None and needed > self._capacity:
            raise Error(
                f"the state would need {needed} positions, and its capacity is {self._capacity}; "
                "rewind it, or make one with a larger capacity"
            )

    def _require_whole(self) -> None:
        if self._is_half_written:
            raise Error("the last run failed while it was overwriting the state; reset the state")


class _Memory:
    """The tensors of a state as the inner model takes them, and what follows from them alone."""

    def __init__(self, model: StatefulModel, tensors: dict[str, Any], capacity: int) -> None:
        self.tensors = tensors
        self.capacity = capacity
        """How many positions those that grow have room for."""
        stored = [(info, tensors[info.name]) for info in model.inner.inputs if info.name in tensors]
        self.sizes = _sizes_shown_by(stored)
        self.resident = _with_resident_tensors(model, self) if len(model.growing) == len(tensors) else None
        """A model that takes only the caller's inputs, if every run can use these very tensors."""


def _with_resident_tensors(model: StatefulModel, memory: _Memory) -> Model | None:
    inner = model.inner
    if not isinstance(inner.executable, NativeExecutable):
        return None
    sizes = Sizes(inner.signature, memory.sizes, {})
    for info in inner.inputs:
        if info.name in memory.tensors and sizes.shape(info.shape) != memory.tensors[info.name].shape:
            return None  # An ordinary run checks these shapes itself, and says what is wrong with them.
    given = tuple(info for info in inner.signature.inputs if info.name not in memory.tensors)
    executable = Resident(inner.executable, [memory.tensors.get(info.name) for info in inner.signature.inputs])
    resident = Model(replace(inner.signature, inputs=given, checks=()), executable, inner.target, inner.threads)
    resident.random_stream = inner.random_stream
    return resident


def _next_lengths(model: StatefulModel, sizes: Sizes) -> dict[Dim, int]:
    lengths: dict[Dim, int] = {}
    for length, next_length in model.next_lengths:
        if lengths.setdefault(length, value := sizes[next_length]) != value:
            raise Error(
                f"the tensors of the state whose length is '{length.name}' would have {lengths[length]} and {value} "
                "positions; give their lengths different names"
            )
    return lengths


def _sizes_shown_by(given: Sequence[tuple[TensorInfo, Any]]) -> dict[Dim, int]:
    sizes: dict[Dim, int] = {}
    for info, array in given:
        if len(array.shape) != len(info.shape):
            raise Error(f"input '{info.name}' must have shape {list(info.shape)}, got {list(array.shape)}")
        for axis, open_size in info.open_axes:
            sizes.setdefault(open_size, array.shape[axis])
    return sizes
