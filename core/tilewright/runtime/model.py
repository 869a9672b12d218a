"""`Model` and `Kernel`: what users call. They check every argument, so that generated code need not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.index import Dim, Index, as_index
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Array
from tilewright.runtime.plan import Signature, TensorInfo

Runner = Callable[[Sequence[Array], Sequence[Array]], None]
"""Fills the output arrays from the inputs. All are contiguous, aligned and of the right shape and dtype."""


class Executable(Protocol):
    """A model that is loaded on a device."""

    def bind(self, sizes: Mapping[Dim, int]) -> Runner:
        """Prepare to run at these sizes. The result may be called from several threads at once."""
        ...


@dataclass(frozen=True)
class _Bound:
    runner: Runner
    output_shapes: list[tuple[int, ...]]


class Model:
    """A compiled model. It may be run from several threads at once, and in a forked child."""

    def __init__(self, signature: Signature, executable: Executable, target: str, threads: int) -> None:
        self.inputs: tuple[TensorInfo, ...] = signature.inputs
        self.outputs: tuple[TensorInfo, ...] = signature.outputs
        self.target, self.threads = target, threads
        self._names = {info.name for info in self.inputs}
        self._bind = functools.lru_cache(maxsize=64)(functools.partial(_bind, signature, executable))

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """Map each input's name to a NumPy array or a DLPack tensor, and get each output by name, in order.

        Inputs are only read. Outputs are new arrays, except those that `out` supplies by name.
        """
        if not isinstance(inputs, Mapping):
            raise Error(f"run takes a dict of inputs by name, not {type(inputs).__name__}; {self._expected()}")
        if inputs.keys() != self._names:
            problems = [f"input '{info.name}' is missing" for info in self.inputs if info.name not in inputs]
            problems += [f"the model has no input {name!r}" for name in inputs if name not in self._names]
            raise Error(f"{', and '.join(problems)}; {self._expected()}")
        arrays = [_input(info, inputs[info.name]) for info in self.inputs]
        bound = self._bind(*(array.shape for array in arrays))
        given = {} if out is None else self._given_outputs(out, bound, arrays)
        results = {
            info.name: given[info.name] if info.name in given else _new_output(info, shape)
            for info, shape in zip(self.outputs, bound.output_shapes, strict=True)
        }
        bound.runner(arrays, list(results.values()))
        return results

    def _expected(self) -> str:
        return f"the model takes {', '.join(map(str, self.inputs)) or 'no inputs'}"

    def _given_outputs(self, out: Mapping[str, Any], bound: _Bound, inputs: list[Array]) -> dict[str, Array]:
        wanted = {info.name: (info, shape) for info, shape in zip(self.outputs, bound.output_shapes, strict=True)}
        if not isinstance(out, Mapping):
            raise Error(f"out must be a dict of arrays by name; the outputs are {', '.join(wanted)}")
        given: dict[str, Array] = {}
        for name, value in out.items():
            if name not in wanted:
                raise Error(f"out: the model has no output {name!r}; its outputs are {', '.join(wanted)}")
            (info, shape), array = wanted[name], _as_array(value, f"out['{name}']")
            if array.shape != shape or array.dtype != info.dtype.numpy:
                raise Error(f"out['{name}'] must be {info.dtype}{list(shape)}, got {array.dtype}{list(array.shape)}")
            if not array.flags.carray:
                raise Error(f"out['{name}'] must be writable, aligned and C-contiguous")
            if any(np.may_share_memory(array, other) for other in (*inputs, *given.values())):
                raise Error(f"out['{name}'] overlaps an input or another output; give it memory of its own")
            given[name] = array
        return given

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, infos)) for infos in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs}) on {self.target}>"


class Kernel:
    """A built compute or schedule. Call it with an array per input; it returns the output, or a tuple of them."""

    def __init__(self, model: Model, *, returns_tuple: bool) -> None:
        self._model, self._returns_tuple = model, returns_tuple

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        inputs, outputs = self._model.inputs, self._model.outputs
        if len(arrays) != len(inputs):
            raise Error(f"the kernel takes {len(inputs)} arrays ({', '.join(map(str, inputs))}), got {len(arrays)}")
        buffers = [] if out is None else out if isinstance(out, tuple | list) else [out]
        if out is not None and len(buffers) != len(outputs):
            raise Error(f"out needs {len(outputs)} arrays ({', '.join(map(str, outputs))}), got {len(buffers)}")
        feeds = {info.name: array for info, array in zip(inputs, arrays, strict=True)}
        results = self._model.run(feeds, {info.name: buffer for info, buffer in zip(outputs, buffers, strict=False)})
        return tuple(results.values()) if self._returns_tuple else next(iter(results.values()))


def _as_array(value: Any, what: str) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise Error(f"{what} must be a NumPy array or support DLPack, got {type(value).__name__}")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as problem:
        raise Error(f"{what} cannot be read through DLPack: {problem}") from None


def _input(info: TensorInfo, value: Any) -> Array:
    array = value if type(value) is np.ndarray else _as_array(value, f"input '{info.name}'")
    dtype = info.dtype.numpy
    if array.dtype == dtype and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    if array.dtype.name != dtype.name:
        raise Error(f"input '{info.name}' must be {info.dtype}, got {array.dtype}; convert it with .astype('{dtype}')")
    return np.array(array, dtype, order="C")


def _new_output(info: TensorInfo, shape: tuple[int, ...]) -> Array:
    try:
        return np.empty(shape, info.dtype.numpy)
    except (MemoryError, ValueError):
        raise Error(f"cannot allocate output '{info.name}' of shape {list(shape)}; use smaller inputs") from None


def _bind(signature: Signature, executable: Executable, *shapes: tuple[int, ...]) -> _Bound:
    """Find the symbolic sizes from the inputs' shapes, and check all that must hold of them."""
    sizes: dict[Dim, int] = {}
    origins: dict[object, str] = {}
    for info, shape in zip(signature.inputs, shapes, strict=True):
        if len(shape) != len(info.shape):
            raise Error(f"input '{info.name}' must have shape {list(info.shape)}, got {list(shape)}")
        for axis, (size, actual) in enumerate(zip(info.shape, shape, strict=True)):
            if isinstance(size, Index) and isinstance(dim := size.atom, Dim) and dim not in sizes:
                sizes[dim], origins[dim] = actual, f"{dim.name} = {actual} from axis {axis} of '{info.name}'"
    known = Rewriter({dim: as_index(size) for dim, size in sizes.items()})

    def explain(uses: frozenset[object]) -> str:
        return f" ({', '.join(text for dim, text in origins.items() if dim in uses)})" if uses else ""

    for info, shape in zip(signature.inputs, shapes, strict=True):
        for axis, (size, actual) in enumerate(zip(map(as_index, info.shape), shape, strict=True)):
            if (wanted := known.index(size).const) != actual:
                raise Error(
                    f"input '{info.name}' must have shape {list(info.shape)}, got {list(shape)}: "
                    f"axis {axis} should be {wanted}{explain(size.uses)}"
                )
    for check in signature.checks:
        if known.expr(check.condition) is not expr.TRUE:
            raise Error(check.message + explain(check.condition.uses))
    output_shapes = [tuple(known.index(as_index(size)).const for size in info.shape) for info in signature.outputs]
    return _Bound(executable.bind(sizes), output_shapes)
