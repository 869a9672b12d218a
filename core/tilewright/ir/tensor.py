"""Tensors, and what makes them: a constant, a compute, or the call of an operator. One with none is an input."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.dtype import DType, DTypeLike, as_dtype
from tilewright.ir.expr import Expr, Memory
from tilewright.ir.index import Dim, Index, IndexLike, Site, Size, Var, as_index, as_size, checked, intern_dim, is_size
from tilewright.ir.operator import Operator, Role
from tilewright.ir.rewrite import Rewriter, fresh_variables, renaming

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[Size, ...]
Node = TypeVar("Node")


class Tensor(Memory):
    """A named array of known rank. Indexing it gives the expression for one element."""

    def __init__(self, name: str, shape: Sequence[Size], dtype: DType, source: Compute | Constant | None = None):
        self.name = name
        self.dtype = dtype
        self._source = source
        self.shape: Shape = tuple(map(as_size, shape))
        self.call: Call | None = None
        """The operator that made this tensor, if one did. These links are the model graph."""

    @property
    def source(self) -> Compute | Constant | None:
        """Where its values come from; None for an input. An operator's computes are built when this is first read."""
        if self._source is None and self.call is not None:
            self.call.build_computes(self)
        return self._source

    @property
    def is_computed(self) -> bool:
        return self.call is not None or isinstance(self._source, Compute)

    @property
    def is_constant(self) -> bool:
        return isinstance(self._source, Constant)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, key: IndexLike | Expr | Sequence[IndexLike | Expr]) -> Expr:
        """An index that comes from data is checked at run time."""
        indices = key if isinstance(key, tuple | list) else (key,)
        if len(indices) != self.ndim:
            raise Error(f"{self} has {self.ndim} axes, but was indexed with {len(indices)}")
        return expr.load(self, [self._subscript(index, axis) for axis, index in enumerate(indices)])

    def _subscript(self, index: Any, axis: int) -> Index:
        if not isinstance(index, Expr):
            return as_index(index)
        if not index.dtype.is_integer:
            raise Error(f"an index into {self} must be an integer, but '{index}' is {index.dtype}")
        return checked_subscript(self, axis, index.astype(DType.INT64))

    def __iter__(self) -> Any:
        raise Error(f"cannot iterate over {self}; put it in a list where several tensors are expected")

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


def checked_subscript(tensor: Tensor, axis: int, value: Expr) -> Index:
    """`value` as an index on `axis`, which fails the run if it is out of range."""
    site = Site(f"an index into axis {axis} of '{tensor.name}' is out of range")
    return checked(value, as_index(tensor.shape[axis]), site)


@dataclass(eq=False)
class Constant:
    """Values known while compiling. They are read on demand, so that a model's weights need not all be in memory."""

    read: Callable[[], Array]


@dataclass(frozen=True, eq=False)
class Reducer:
    """An associative and commutative way to fold tuples. `combined` is written over the 0-d `left` and `right`."""

    name: str
    identity: tuple[Expr, ...]
    left: tuple[Tensor, ...]
    right: tuple[Tensor, ...]
    combined: tuple[Expr, ...]

    @property
    def is_sum(self) -> bool:
        total, *others = self.combined
        adds = total.op == "add" and set(total.args) == {self.left[0][()], self.right[0][()]}
        return adds and not others and not self.identity[0].args[0]

    def combine(self, left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
        operands = zip((*self.left, *self.right), (*left, *right), strict=True)
        rewriter = Rewriter(loads={slot: _always(value) for slot, value in operands})
        return tuple(map(rewriter.expr, self.combined))


def _always(value: Expr) -> Callable[[object], Expr]:
    return lambda _: value


@dataclass(frozen=True, eq=False)
class Check:
    """A condition on symbolic sizes, tested when a run starts."""

    condition: Expr
    message: str


@dataclass(eq=False)
class Compute:
    """For every point of `axes`: `values`, folded over `reduce_axes` if there is a `reducer`."""

    axes: tuple[Var, ...]
    values: tuple[Expr, ...]
    reduce_axes: tuple[Var, ...] = ()
    reducer: Reducer | None = None
    checks: tuple[Check, ...] = ()
    tensors: tuple[Tensor, ...] = ()

    def __post_init__(self) -> None:
        self.inputs: tuple[Tensor, ...] = tuple(dict.fromkeys(load.args[0] for load in expr.loads(self.values)))

    def loads_of(self, source: Tensor) -> Sequence[Expr]:
        """The places where its values read this input."""
        return self._loads.get(source, ())

    @functools.cached_property
    def _loads(self) -> dict[Tensor, list[Expr]]:
        loads: dict[Tensor, list[Expr]] = {}
        for load in expr.loads(self.values):
            loads.setdefault(load.args[0], []).append(load)
        return loads

    @property
    def dims(self) -> set[Dim]:
        """The symbolic sizes that it depends on."""
        return {item for part in self._parts() for item in part.uses if isinstance(item, Dim)}

    def _parts(self) -> list[Expr | Index]:
        extents = (axis.extent for axis in (*self.axes, *self.reduce_axes))
        return [*self.values, *(check.condition for check in self.checks), *extents]

    @property
    def is_foldable(self) -> bool:
        """Whether to work it out while compiling, if its inputs are constants."""
        return not self.dims

    @property
    def overwrites(self) -> Tensor | None:
        """An input that the result starts as a copy of, and that could therefore be updated in its place."""
        return None

    def reading(self, inputs: Sequence[Tensor]) -> Compute:
        """The same on other inputs, with index variables of its own. It has no tensors yet."""
        tensors = dict(zip(self.inputs, inputs, strict=True))
        variables = fresh_variables((*self.axes, *self.reduce_axes))
        return replace(
            self,
            axes=tuple(variables[axis] for axis in self.axes),
            reduce_axes=tuple(variables[axis] for axis in self.reduce_axes),
            values=tuple(map(renaming(variables, tensors).expr, self.values)),
        )

    def named(self, name: str) -> tuple[Tensor, ...]:
        """Make the tensors that hold the results."""
        shape = [axis.extent for axis in self.axes]
        names = [name] if len(self.values) == 1 else [f"{name}.{n}" for n in range(len(self.values))]
        self.tensors = tuple(Tensor(n, shape, value.dtype, self) for n, value in zip(names, self.values, strict=True))
        return self.tensors


@dataclass(eq=False)
class Definition:
    """An operator with given attributes, worked out once for inputs of given shapes and dtypes.

    All the calls that have those share it. Passes read the computes here, so that moving a call to other inputs costs
    no more than making its result tensors.
    """

    operator: Operator
    attrs: Mapping[str, Any]
    slots: tuple[tuple[str, int | range], ...]
    """Each parameter that takes a tensor or a list of them, and where those are among the inputs."""
    inputs: tuple[Tensor, ...]
    """A placeholder for each input. A tensor that is given twice has one placeholder."""
    outputs: tuple[Tensor, ...]
    redefine: Callable[..., Any]
    """Applies the operator to other kinds of inputs or to other attributes, all given by keyword."""
    gives_tuple: bool = False
    identity: Hashable = field(default_factory=object)
    """Equal for two definitions only if they have the same operator, attributes and input types."""

    @functools.cached_property
    def stages(self) -> list[list[Compute]]:
        """For each output, the computes that lead to it from the placeholders."""
        return [stages([output], self.inputs) for output in self.outputs]

    def arguments(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        """The operator's arguments by name, with these inputs."""
        tensors = {
            key: inputs[at] if isinstance(at, int) else tuple(inputs[at.start : at.stop]) for key, at in self.slots
        }
        return {**tensors, **self.attrs}

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        return input_types(inputs) == input_types(self.inputs)

    def call(self, inputs: Sequence[Tensor], label: str = "") -> tuple[Tensor, ...]:
        """The results for inputs that fit. An output that is one of the inputs, or a constant, is no new node."""
        call = Call(self, tuple(inputs), label)
        results = []
        for output in self.outputs:
            if output in self.inputs:
                results.append(inputs[self.inputs.index(output)])
            elif not output.is_computed:
                results.append(output)
            else:
                results.append(Tensor(output.name, output.shape, output.dtype))
                results[-1].call = call
        call.outputs = tuple(results)
        return call.outputs

    def applied(self, inputs: Sequence[Tensor], label: str = "", /, **changed: Any) -> tuple[Tensor, ...]:
        """The results of the same operator on any tensors, and with other attributes if any are given."""
        if not changed and self.fits(inputs):
            return self.call(inputs, label)
        made = self.redefine(**{**self.arguments(inputs), **changed})
        results = made if self.gives_tuple else (made,)
        for result in results:
            if result.call is not None and not result.call.label:
                result.call.label = label
        return tuple(results)

    def results(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Run the operator's function on these inputs. The results are its own computes, or its inner operators'."""
        results = self.operator.define(**self.arguments(inputs))
        return tuple(results) if self.gives_tuple else (results,)


def input_types(inputs: Sequence[Tensor]) -> tuple[tuple[Shape, DType, int], ...]:
    """All that an operator may know of its inputs: their shapes, their dtypes, and which are the same tensor."""
    first: dict[Tensor, int] = {}
    return tuple((x.shape, x.dtype, first.setdefault(x, n)) for n, x in enumerate(inputs))


@dataclass(eq=False)
class Call:
    """A node of the graph: one use of an operator."""

    definition: Definition
    inputs: tuple[Tensor, ...]
    label: str = ""
    """What errors call it, such as the name of an ONNX node."""
    outputs: tuple[Tensor, ...] = ()
    _own_tensors: dict[Tensor, Tensor] = field(default_factory=dict, init=False, repr=False)
    """What stands for each of the definition's tensors, as far as the computes have been built."""

    @property
    def op(self) -> str:
        return self.definition.operator.name

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.definition.attrs

    @property
    def role(self) -> Role:
        return self.definition.operator.role

    @property
    def elementwise(self) -> bool:
        return self.role is Role.ELEMENTWISE

    @property
    def exact(self) -> list[Tensor]:
        """The inputs that must not be rounded to float16 for storage."""
        slots = (at for key, at in self.definition.slots if key in self.definition.operator.exact)
        return [self.inputs[n] for at in slots for n in ([at] if isinstance(at, int) else at)]

    @property
    def aliases(self) -> dict[Tensor, Tensor]:
        """For an output that only changes some elements of an input: that input, whose memory it may take over."""
        formal = self.definition.inputs
        if len(self.outputs) != 1 or not self.definition.stages[0]:
            return {}
        *earlier, last = self.definition.stages[0]
        target = last.overwrites
        if formal.count(target) != 1 or any(target in stage.inputs for stage in earlier):
            return {}
        return {self.outputs[0]: self.inputs[formal.index(target)]}

    def apply(self, inputs: Sequence[Tensor], **changed: Any) -> Tensor:
        """The same operator on other tensors, and with other attributes if any are given. It must have one result."""
        (result,) = self.definition.applied(inputs, self.label, **changed)
        return result

    def build_computes(self, output: Tensor) -> None:
        """Give an output its own copy of the definition's computes. Outputs share the stages that they both need."""
        own = self._own_tensors
        if not own:
            formal = (*self.definition.inputs, *self.definition.outputs)
            own.update(dict(zip(formal, (*self.inputs, *self.outputs), strict=True)))  # At once, for other threads.
        for stage in self.definition.stages[self.outputs.index(output)]:
            if all(x in own and own[x]._source is not None for x in stage.tensors):
                continue
            twin = stage.reading([own.get(x, x) for x in stage.inputs])
            twin.tensors = tuple(own.setdefault(x, Tensor(x.name, x.shape, x.dtype)) for x in stage.tensors)
            for tensor in twin.tensors:
                tensor._source = twin


def as_shape(shape: Iterable[Size], what: str) -> Shape:
    if not isinstance(shape, Iterable):
        raise Error(f"the shape of {what} must be a sequence of sizes, got {shape!r}")
    sizes = tuple(map(as_index, shape))
    if any(size.hi < 0 or not is_size(size) for size in sizes):
        raise Error(f"the shape of {what} must hold non-negative integers or tw.dim sizes, got {sizes}")
    return tuple(map(as_size, sizes))


def placeholder(shape: Iterable[Size], dtype: DTypeLike = DType.FLOAT32, name: str = "input") -> Tensor:
    """An input. Any extent may be a `tw.dim`."""
    return Tensor(name, as_shape(shape, f"'{name}'"), as_dtype(dtype))


def constant(value: ArrayLike, dtype: DTypeLike | None = None, name: str = "constant") -> Tensor:
    """A tensor of known values, copied from `value`."""
    try:
        array = np.array(value, None if dtype is None else as_dtype(dtype).numpy, order="C")
    except (TypeError, ValueError, OverflowError) as problem:
        raise Error(f"constant '{name}' must be an array of numbers: {problem}") from None
    return Tensor(name, array.shape, as_dtype(array.dtype), Constant(lambda: array))


class Counted(Dim):
    """A size that is the value of a 0-d int64 tensor. A negative value fails the run with `message`."""

    __slots__ = ("count", "message")
    count: Tensor
    message: str


_counted = itertools.count(1)


def size_from(count: Tensor, message: str = "a size is negative") -> Index:
    """A size that depends on data. A run computes `count` first, and only then whatever has this size."""
    if not isinstance(count, Tensor) or count.shape or count.dtype is not DType.INT64:
        raise Error(f"a size must come from a 0-d int64 tensor, got {count!r}")
    while True:  # A model that was loaded from a file may have the name already.
        size = Counted(f"{count.name}#{next(_counted)}")
        size.count, size.message = count, message
        if (interned := intern_dim(size)).atom is size:
            return interned


def postorder(roots: Iterable[Node], inputs_of: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Everything that `roots` depend on, each after its own inputs. Uses no recursion, so chains may be long."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    pending = [iter(list(roots))]
    while True:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(list(inputs_of(node))))
                break
        else:
            if not path:
                return order
            pending.pop()
            order.append(path.pop())


def stages(outputs: Iterable[Tensor], given: Iterable[Tensor] = ()) -> list[Compute]:
    """The computes between `given` and `outputs`, producers first."""
    stop = set(given)

    def computes(tensors: Iterable[Tensor]) -> list[Compute]:
        return [t.source for t in tensors if t not in stop and isinstance(t.source, Compute)]

    return postorder(computes(outputs), lambda compute: computes(compute.inputs))
