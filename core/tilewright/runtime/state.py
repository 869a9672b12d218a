"""State: tensors that live from one run to the next, such as a conversation's key-value cache.

A model that is compiled with `state=` holds none itself. Each conversation or stream makes its own `State`, and runs
through that. A tensor that the compiler updates in place stays where the kernels run, with room to grow. Any other is
simply an output of one run that becomes an input of the next.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tilewright.errors import Error
from tilewright.ir.index import Dim
from tilewright.ir.tensor import Array
from tilewright.runtime.model import Executable, KernelTime, Model, Out, Outputs, as_array, new_output
from tilewright.runtime.plan import Signature, TensorInfo
from tilewright.runtime.sizes import Sizes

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
        self._infos = {info.name: info for info in model.inner.inputs if info.name in model.pairs}
        self._in_place = {kept.name: kept for kept in model.inner.signature.state}
        self._growing = [kept for kept in self._in_place.values() if kept.axis is not None]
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
        lengths = {kept.name: arrays[kept.name].shape[kept.axis or 0] for kept in self._growing if kept.name in arrays}
        self._require_room(max(lengths.values(), default=0))
        with self._lock:
            self._initial = arrays
            """What the user gave, until the first run shows the other sizes and the tensors are made."""
            self._tensors: dict[str, Any] = {}
            self._lengths = {kept.name: lengths.get(kept.name, 0) for kept in self._growing}
            self._is_half_written = False

    def rewind(self, length: int) -> None:
        """Keep only the first `length` positions."""
        with self._lock:
            if others := self._infos.keys() - self._lengths.keys():
                raise Error(f"state '{min(others)}' is not only appended to, so it cannot be rewound; use reset")
            if not hasattr(length, "__index__") or not 0 <= length <= self.length:
                raise Error(f"rewind takes a length from 0 to {self.length}, got {length!r}")
            self._lengths = {name: min(own, int(length)) for name, own in self._lengths.items()}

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
            if name not in self._tensors and name not in self._initial:
                raise Error(f"state '{name}' has no shape until the first run; give it an initial value")
            return np.array(self._used_part(name))

    def __reduce__(self) -> NoReturn:
        raise Error("a state cannot be pickled or copied; read its tensors by name, and pass them as initial=")

    def _run(self, inputs: Mapping[str, Any], out: Out, *, is_timed: bool) -> tuple[dict[str, Any], list[KernelTime]]:
        arrays = self._model.checked_inputs(inputs)
        with self._lock:
            self._require_whole()
            tensors = self._tensors or self._first_tensors(arrays)
            known = self._known_lengths()
            lengths = self._next_lengths(arrays, tensors, known)
            tensors = self._with_room(tensors, max(lengths.values(), default=0))
            if isinstance(out, Mapping) and (own := out.keys() & self._model.pairs.values()):
                raise Error(f"out: output '{min(own)}' goes into the state; read it from there after the run")
            results, times = self._inner.execute(
                {**arrays, **tensors}, out, is_timed=is_timed, known=tuple(known.items()), starting=self._starting
            )
            fed_back = {name: results.pop(output) for name, output in self._model.pairs.items() if output in results}
            self._tensors = tensors | fed_back
            self._lengths = lengths
            self._initial = {}
            self._is_half_written = False
            return results, times

    def _starting(self) -> None:
        """Appending leaves the old positions as they are, but a run that overwrites some must finish."""
        self._is_half_written = bool(self._tensors) and len(self._growing) < len(self._in_place)

    def _first_tensors(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Make the tensors, whose open sizes come from the first inputs and from the initial values. Others are 0."""
        given = [(info, inputs[info.name]) for info in self._model.inputs]
        given += [(self._infos[name], array) for name, array in self._initial.items()]
        sizes = _sizes_shown_by(given)
        tensors = {}
        for name, info in self._infos.items():
            if name in self._initial:
                tensors[name] = np.array(self._used_part(name))
                continue
            axis = self._in_place[name].axis if name in self._in_place else None
            zeros = {open_size: 0 for _, open_size in info.open_axes if open_size not in sizes}
            shape = Sizes(self._inner.signature, sizes | zeros, {}).shape(info.shape)
            if shape is None:
                raise Error(f"the inputs do not show the shape of state {info}; give it an initial value")
            tensors[name] = _zeros(info, shape if axis is None else _with_size(shape, axis, 0))
        overwritten = (kept.name for kept in self._in_place.values() if kept.axis is None)
        return tensors | {name: self._inner.executable.keep(tensors[name]) for name in overwritten}

    def _known_lengths(self) -> dict[Dim, int]:
        """The value of each size that stands for a length. Tensors that share one must be equally long."""
        known: dict[Dim, int] = {}
        for kept in self._growing:
            if known.setdefault(kept.length_dim, self._lengths[kept.name]) != self._lengths[kept.name]:
                raise Error(
                    f"state '{kept.name}' has {self._lengths[kept.name]} positions, and another whose length is also "
                    f"'{kept.length}' has {known[kept.length_dim]}; give them initial values of the same length"
                )
        return known

    def _next_lengths(
        self, inputs: Mapping[str, Any], tensors: Mapping[str, Any], known: dict[Dim, int]
    ) -> dict[str, int]:
        arrays = {**inputs, **tensors}
        shown = _sizes_shown_by([(info, arrays[info.name]) for info in self._inner.inputs])
        sizes = Sizes(self._inner.signature, shown | known, {})
        return {kept.name: sizes[kept.next_length] for kept in self._growing}

    def _with_room(self, tensors: dict[str, Any], needed: int) -> dict[str, Any]:
        """The tensors, with those that grow moved to larger memory if they need it. All have the same capacity."""
        self._require_room(needed)
        if self._tensors and all(tensors[kept.name].shape[kept.axis] >= needed for kept in self._growing):
            return tensors
        capacity = self._capacity or max(2 * needed, _FIRST_CAPACITY)
        larger = dict(tensors)
        for kept in self._growing:
            axis = kept.axis or 0
            old = self._used_part(kept.name) if self._tensors else tensors[kept.name]
            new = _zeros(self._infos[kept.name], _with_size(old.shape, axis, capacity))
            new[_first(axis, old.shape[axis])] = old
            larger[kept.name] = self._inner.executable.keep(new)
        return larger

    def _used_part(self, name: str) -> Array:
        array = self._initial[name] if name in self._initial else self._inner.fetch(self._tensors[name])
        return array[_first(self._in_place[name].axis or 0, self._lengths[name])] if name in self._lengths else array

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


def _sizes_shown_by(given: Sequence[tuple[TensorInfo, Any]]) -> dict[Dim, int]:
    sizes: dict[Dim, int] = {}
    for info, array in given:
        if len(array.shape) != len(info.shape):
            raise Error(f"input '{info.name}' must have shape {list(info.shape)}, got {list(array.shape)}")
        for axis, open_size in info.open_axes:
            sizes.setdefault(open_size, array.shape[axis])
    return sizes


def _zeros(info: TensorInfo, shape: tuple[int, ...]) -> Array:
    try:
        array: Array = new_output(info, shape, None)
    except Error:
        raise Error(f"there is no memory for state '{info.name}' of shape {list(shape)}; use less capacity") from None
    array.fill(0)
    return array


def _with_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _first(axis: int, length: int) -> tuple[slice, ...]:
    """The index of the first positions along an axis."""
    return (*[slice(None)] * axis, slice(length))
