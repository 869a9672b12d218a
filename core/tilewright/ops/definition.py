"""What makes a function an operator, and the argument handling that operators share."""

import enum
import functools
import importlib
import inspect
import pkgutil
import struct
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tilewright.errors import Error
from tilewright.ir.dtype import DType, DTypeLike, as_dtype
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, Var, given_dims
from tilewright.ir.operator import Operator, Role
from tilewright.ir.tensor import Check, Counted, Definition, Tensor, input_types
from tilewright.ops.composite import Operation

Params = ParamSpec("Params")
Results = TypeVar("Results", bound=Tensor | tuple[Tensor, ...])
Axes = int | Sequence[int]
_built_in = {"compute"}
"""The names of our own operators. A compute that no operator made goes by the first."""
_declared = {"compute"}
"""The names of all the operators that have been declared so far, plugins' included."""
_definitions: weakref.WeakValueDictionary[Hashable, Definition] = weakref.WeakValueDictionary()
"""Those of the built-in operators, by their identities. Each lasts for as long as some call uses it."""
_IMMUTABLE = (type(None), bool, int, str, bytes, enum.Enum, np.dtype, type, Index, Expr, Operation)


def operator(
    name: str | None = None,
    *,
    elementwise: bool = False,
    commutative: bool = False,
    composite: bool = False,
    exact: Sequence[str] = (),
    role: Role = Role.FIXED,
    neutral: Mapping[str, Any] = {},
) -> Callable[[Callable[Params, Results]], Callable[Params, Results]]:
    """Make a function of tensors one node of a graph, so that templates can be registered under its name.

    Its arguments that are tensors, or lists of them, are the node's inputs. The others are its attributes. It returns
    a tensor or a tuple of tensors, and it may depend on nothing but the attributes and the inputs' shapes and dtypes.
    `Operator` says what the keywords mean; `elementwise` is short for that role.
    """

    def decorate(function: Callable[Params, Results]) -> Callable[Params, Results]:
        op = name or function.__name__
        if str(function.__module__).startswith("tilewright."):
            _built_in.add(op)
        elif op in _all_built_in():  # Passes and templates would take it for ours.
            raise Error(f"operator '{op}' is built in; give yours another name, as in @tw.ops.operator('mine.{op}')")
        _declared.add(op)
        signature = inspect.signature(function)
        wants_tensor = [key for key, value in signature.parameters.items() if value.annotation in (Tensor, "Tensor")]

        @functools.wraps(function)
        def apply(*args: Params.args, **kwargs: Params.kwargs) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            require_tensors(op, **{key: bound.arguments[key] for key in wants_tensor})
            return _applied(apply.operator, **bound.arguments)  # type: ignore[attr-defined]

        own_role = Role.ELEMENTWISE if elementwise else role
        positional = tuple(key for key, value in signature.parameters.items() if value.kind < value.VAR_POSITIONAL)
        facts = Operator(op, _ByKeyword(apply), positional, own_role, neutral, commutative, composite, tuple(exact))
        apply.op = op  # type: ignore[attr-defined]
        apply.operator = facts  # type: ignore[attr-defined]
        return apply

    return decorate


class _ByKeyword:
    """Calls the function behind an operator with its arguments by name, whatever kinds of parameter it has."""

    def __init__(self, decorated: Any) -> None:
        self.decorated = decorated

    def __call__(self, /, **arguments: Any) -> Any:
        function = self.decorated.__wrapped__
        bound = inspect.BoundArguments(_signature(function), arguments)
        return function(*bound.args, **bound.kwargs)


_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


def _applied(operator: Operator, /, **arguments: Any) -> Any:
    """A call of an operator. A built-in one's function runs only once for the same attributes and input types."""
    inputs: list[Tensor] = []
    slots: list[tuple[str, int | range]] = []
    attrs: dict[str, Any] = {}
    for key, given in arguments.items():
        value = _frozen(given)
        if isinstance(value, Tensor):
            slots.append((key, len(inputs)))
            inputs.append(value)
        elif isinstance(value, tuple) and value and all(isinstance(item, Tensor) for item in value):
            slots.append((key, range(len(inputs), len(inputs) + len(value))))
            inputs += value
        else:
            attrs[key] = value
    identity = operator, tuple(slots), _identity(tuple(sorted(attrs.items()))), input_types(inputs)
    definition = _definitions.get(identity)
    if definition is None:
        before = Var("before", 1)
        definition = _defined(operator, attrs, tuple(slots), inputs)
        if _makes_sizes(definition, before.serial) or _reads_other_data(definition):
            # Such a call is no one node: its results need more than its inputs, so its parts join the graph instead.
            return operator.define(**definition.arguments(inputs))
        definition.identity = identity
        if operator.name in _built_in:  # Another's function may read a variable that changes, as in a notebook.
            definition = _definitions.setdefault(identity, definition)
    results = definition.call(inputs)
    return results if definition.gives_tuple else results[0]


def _defined(
    operator: Operator, attrs: Mapping[str, Any], slots: tuple[tuple[str, int | range], ...], inputs: Sequence[Tensor]
) -> Definition:
    placeholders = {x: Tensor(x.name, x.shape, x.dtype) for x in inputs}
    formal = tuple(placeholders[x] for x in inputs)
    definition = Definition(operator, attrs, slots, formal, (), functools.partial(_applied, operator))
    arguments = definition.arguments(formal)
    try:
        results = operator.define(**arguments)
    except (TypeError, AttributeError, ValueError, OverflowError, IndexError) as problem:
        given = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        raise Error(
            f"{operator.name}: an argument is of the wrong kind or size ({problem}), among {given}"
        ) from problem
    definition.gives_tuple = isinstance(results, tuple)
    definition.outputs = results if isinstance(results, tuple) else (results,)
    computed = [output for output in definition.outputs if output not in formal]
    if not all(isinstance(output, Tensor) for output in computed) or len(set(computed)) < len(computed):
        raise Error(f"operator '{operator.name}' must return a tensor, or a tuple of distinct ones, got {results!r}")
    return definition


def _makes_sizes(definition: Definition, since: int) -> bool:
    """Whether some compute has a size from data that was made after the index variable with this serial number."""
    used = (dim for stages in definition.stages for stage in stages for dim in stage.dims)
    return any(isinstance(dim, Counted) and dim.serial > since for dim in given_dims(used))


def _reads_other_data(definition: Definition) -> bool:
    """Whether it reads run-time data that is not among its inputs, as from a closure or from a dict."""
    read = {x for stages in definition.stages for stage in stages for x in stage.inputs}
    return any(not x.is_computed and not x.is_constant for x in read.difference(definition.inputs))


def same_attributes(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two calls' attributes are sure to mean the same."""
    return _identity(tuple(sorted(first.items()))) == _identity(tuple(sorted(second.items())))


def _identity(value: Any) -> Hashable:
    """Equal for two attributes only if they are sure to mean the same, which 1 and 1.0, or 0.0 and -0.0, do not."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    if isinstance(value, float):
        return float, struct.pack("d", value)
    if isinstance(value, Check):
        return Check, value.condition, value.message
    if isinstance(value, _IMMUTABLE):
        return type(value), value
    return object()  # It may have changed since it was last seen.


def is_operator(name: str) -> bool:
    """Whether an operator of this name is built in, or has been declared."""
    return name in _declared or name in _all_built_in()


def operator_names() -> set[str]:
    return _all_built_in() | _declared


@functools.cache
def _all_built_in() -> set[str]:
    for module in pkgutil.iter_modules(importlib.import_module(__package__).__path__):
        importlib.import_module(f"{__package__}.{module.name}")
    return _built_in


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
