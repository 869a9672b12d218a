"""What makes a function an operator, and the argument handling that operators share."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec

import numpy as np

from tilewright.errors import Error
from tilewright.ir.dtype import DType, DTypeLike, as_dtype
from tilewright.ir.tensor import Call, Tensor

Params = ParamSpec("Params")
Axes = int | Sequence[int]
_built_in = {"compute"}
"""The names of our own operators. A compute that no operator made goes by the first."""


def operator(
    name: str | None = None, *, elementwise: bool = False, exact: Sequence[str] = ()
) -> Callable[[Callable[Params, Tensor]], Callable[Params, Tensor]]:
    """Make a function of tensors one node of a graph, so that templates can be registered under its name.

    Its arguments that are tensors, or lists of them, are the node's inputs. The others are its attributes. Those
    named in `exact` are never stored as halves.
    """

    def decorate(function: Callable[Params, Tensor]) -> Callable[Params, Tensor]:
        signature, op = inspect.signature(function), name or function.__name__
        if str(function.__module__).startswith("tilewright."):
            _built_in.add(op)
        elif op in _all_built_in():  # Passes and templates would take it for ours.
            raise Error(f"operator '{op}' is built in; give yours another name, as in @tw.ops.operator('mine.{op}')")
        wants_tensor = [key for key, value in signature.parameters.items() if value.annotation in (Tensor, "Tensor")]

        @functools.wraps(function)
        def apply(*args: Params.args, **kwargs: Params.kwargs) -> Tensor:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            require_tensors(op, **{key: bound.arguments[key] for key in wants_tensor})
            inputs: list[Tensor] = []
            slots: list[tuple[str, int | range]] = []
            attrs = {}
            for key, value in bound.arguments.items():
                bound.arguments[key] = value = _frozen(value)
                if isinstance(value, Tensor):
                    slots.append((key, len(inputs)))
                    inputs.append(value)
                elif isinstance(value, tuple) and value and all(isinstance(item, Tensor) for item in value):
                    slots.append((key, range(len(inputs), len(inputs) + len(value))))
                    inputs += value
                else:
                    attrs[key] = value
            try:
                result = function(*bound.args, **bound.kwargs)
            except (TypeError, AttributeError, ValueError, OverflowError, IndexError) as problem:
                given = ", ".join(f"{key}={value!r}" for key, value in bound.arguments.items())
                raise Error(f"{op}: an argument is of the wrong kind or size ({problem}), among {given}") from problem
            if result not in inputs:
                kept = tuple(inputs[at] for key, at in slots if key in exact and isinstance(at, int))
                result.call = Call(op, _Again(apply, tuple(slots)), tuple(inputs), attrs, "", elementwise, kept)
            return result

        apply.op = op  # type: ignore[attr-defined]
        return apply

    return decorate


@functools.cache
def _all_built_in() -> set[str]:
    for module in pkgutil.iter_modules(importlib.import_module(__package__).__path__):
        importlib.import_module(f"{__package__}.{module.name}")
    return _built_in


@dataclass(frozen=True)
class _Again:
    """Calls an operator with each input in its place. Two are equal only if they would compute the same."""

    operator: Callable[..., Tensor]
    slots: tuple[tuple[str, int | range], ...]

    def __call__(self, /, *inputs: Tensor, **attrs: Any) -> Tensor:
        tensors = {key: inputs[at] if isinstance(at, int) else inputs[at.start : at.stop] for key, at in self.slots}
        return self.operator(**tensors, **attrs)


def _frozen(value: Any) -> Any:
    """Attributes are read again while compiling, so they must not be the caller's own lists."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range | Iterator) else value


def require_tensors(op: str, **arguments: object) -> None:
    for key, value in arguments.items():
        if not isinstance(value, Tensor):
            raise Error(f"{op}: '{key}' must be a tensor, got {type(value).__name__}; wrap values in tw.constant")


def require_same_dtype(op: str, *tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise Error(f"{op}: the operands must share a dtype, got {', '.join(str(t.dtype) for t in tensors)}; cast one")


def require_floats(op: str, x: Tensor) -> None:
    if not x.dtype.is_float:
        raise Error(f"{op}: the data must be float, got {x.dtype}; cast it first")


def require_indices(op: str, indices: Tensor) -> None:
    if not indices.dtype.is_integer:
        raise Error(f"{op}: the indices must be integers, got {indices.dtype}")


def product_dtype(op: str, data: Tensor, weights: Tensor, out_dtype: DTypeLike | None) -> DType:
    """The dtype of a sum of products. Without `out_dtype` the operands must share one."""
    require_tensors(op, data=data, weights=weights)
    if out_dtype is None:
        require_same_dtype(op, data, weights)
    return as_dtype(out_dtype or data.dtype)


def normalise_axis(op: str, axis: int, rank: int) -> int:
    """Count a negative axis from the end."""
    if not hasattr(axis, "__index__") or not -rank <= axis < rank:
        raise Error(f"{op}: axis {axis!r} is out of range for rank {rank}")
    return int(axis) % rank


def normalise_axes(op: str, axes: Axes, rank: int) -> tuple[int, ...]:
    """Count negative axes from the end, keeping the order."""
    listed = list(axes) if isinstance(axes, Sequence) else [axes]
    result = tuple(normalise_axis(op, axis, rank) for axis in listed)
    if len(set(result)) < len(result):
        raise Error(f"{op}: the axes {listed} name one axis twice")
    return result
