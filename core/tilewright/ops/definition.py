"""What makes a function an operator, and the argument handling that operators share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from tilewright.errors import Error
from tilewright.ir.tensor import Call, Tensor

Params = ParamSpec("Params")
Axes = int | Sequence[int]


def operator(
    name: str | None = None, *, elementwise: bool = False
) -> Callable[[Callable[Params, Tensor]], Callable[Params, Tensor]]:
    """Make a function of tensors one node of a graph, so that templates can be registered under its name.

    Its arguments that are tensors, or lists of them, are the node's inputs. The others are its attributes.
    """

    def decorate(function: Callable[Params, Tensor]) -> Callable[Params, Tensor]:
        signature, op = inspect.signature(function), name or function.__name__
        wants_tensor = [key for key, value in signature.parameters.items() if value.annotation in (Tensor, "Tensor")]

        @functools.wraps(function)
        def apply(*args: Params.args, **kwargs: Params.kwargs) -> Tensor:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            require_tensors(op, **{key: bound.arguments[key] for key in wants_tensor})
            result = function(*args, **kwargs)
            inputs: list[Tensor] = []
            slots: dict[str, int | slice] = {}
            attrs = {}
            for key, value in bound.arguments.items():
                if isinstance(value, Tensor):
                    slots[key] = len(inputs)
                    inputs.append(value)
                elif isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
                    slots[key] = slice(len(inputs), len(inputs) + len(value))
                    inputs += value
                else:
                    attrs[key] = value
            if result not in inputs:
                result.call = Call(op, functools.partial(_again, apply, slots), tuple(inputs), attrs, "", elementwise)
            return result

        return apply

    return decorate


def _again(apply: Callable[..., Tensor], slots: dict[str, Any], /, *inputs: Tensor, **attrs: Any) -> Tensor:
    return apply(**{key: inputs[slot] for key, slot in slots.items()}, **attrs)


def require_tensors(op: str, **arguments: object) -> None:
    for key, value in arguments.items():
        if not isinstance(value, Tensor):
            raise Error(f"{op}: '{key}' must be a tensor, got {type(value).__name__}; wrap values in tw.constant")


def require_same_dtype(op: str, *tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise Error(f"{op}: the operands must share a dtype, got {', '.join(str(t.dtype) for t in tensors)}; cast one")


def normalise_axes(op: str, axes: Axes, rank: int) -> tuple[int, ...]:
    """Count negative axes from the end, keeping the order."""
    listed = list(axes) if isinstance(axes, Sequence) else [axes]
    for axis in listed:
        if not hasattr(axis, "__index__") or not -rank <= axis < rank:
            raise Error(f"{op}: axis {axis!r} is out of range for rank {rank}")
    result = tuple(int(axis) % rank for axis in listed)
    if len(set(result)) < len(result):
        raise Error(f"{op}: the axes {listed} name one axis twice")
    return result
