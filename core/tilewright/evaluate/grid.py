"""Evaluates expressions at every point of a grid at once. Each variable is one axis of the arrays."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Atom, Binary, Checked, Index, ProductAtom, Var
from tilewright.ir.tensor import Array, Tensor

TakenBranches = tuple[tuple[Expr, bool], ...]
"""The conditions of the enclosing `where`s, and which way each went."""
_EVERYWHERE = np.array(True)


def _divide(a: Array, b: Array) -> Array:
    """Divide as a kernel does, which rounds integers toward zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)  # type: ignore[no-any-return]


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "min": np.minimum, "max": np.maximum,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "not": np.invert, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "floor": np.floor,
    "ceil": np.ceil, "round": np.rint, "exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": _erf, "pow": np.power,
    "shl": np.left_shift, "shr": np.right_shift,
}  # fmt: skip
_INDEX_OPERATIONS = {"div": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum}


class GridEvaluator:
    """Gives the value of an expression as an array, with one axis for each of `variables`."""

    def __init__(
        self, variables: Sequence[Var], arrays: Mapping[Tensor, Array], ranges: Mapping[Var, range] = {}
    ) -> None:
        """A variable in `ranges` takes only those values."""
        self.variables = list(variables)
        self.arrays = arrays
        self._ranges = {var: ranges.get(var, range(var.extent.const)) for var in variables}
        self.shape = tuple(map(len, self._ranges.values()))
        self._unit = (1,) * len(variables)
        self._done: dict[tuple[Expr, TakenBranches | None], Array] = {}
        self._reads_out_of_range = 0
        self.live: Array = _EVERYWHERE
        """A mask of the points whose values are wanted. A read that is out of range at another point is no error."""

    def value(self, node: Expr, path: TakenBranches = ()) -> Array:
        """The values of an expression under some conditions. They are cached.

        Only an expression that reads out of range depends on the conditions, so any other is evaluated just once.
        """
        if (found := self._done.get((node, None))) is not None:
            return found
        if (node, path) in self._done:
            self._reads_out_of_range += 1
            return self._done[node, path]
        before = self._reads_out_of_range
        found = np.asarray(self._value(node, path))
        self._done[node, None if before == self._reads_out_of_range else path] = found
        return found

    def _value(self, node: Expr, path: TakenBranches) -> Any:
        op, args = node.op, node.args
        if op == "const":
            return np.full(self._unit, args[0], node.dtype.numpy)
        if op in ("index", "below_zero"):
            return self._index(args[0], path) if op == "index" else self._index(args[0], path) < 0
        if op == "load":
            return self._load(node, path)
        if op == "select":
            then = self.value(args[1], (*path, (args[0], True)))
            otherwise = self.value(args[2], (*path, (args[0], False)))
            return np.where(self.value(args[0], path), then, otherwise)
        if op == "bitcast":
            return np.asarray(self.value(args[0], path)).view(node.dtype.numpy)
        if op == "cast":
            return _cast(self.value(args[0], path).astype(args[0].dtype.widened.numpy, copy=False), node.dtype)
        operands = (self.value(arg, path).astype(arg.dtype.widened.numpy, copy=False) for arg in args)
        return np.asarray(_OPERATIONS[op](*operands)).astype(node.dtype.numpy, copy=False)

    def _index(self, index: Index, path: TakenBranches) -> Array:
        return sum((self._atom(atom, path) * coef for atom, coef in index.terms), np.full(self._unit, index.const))

    def _atom(self, atom: Atom, path: TakenBranches) -> Any:
        if isinstance(atom, Var):
            return np.arange(self._ranges[atom].start, self._ranges[atom].stop).reshape(
                [-1 if var is atom else 1 for var in self.variables]
            )
        if isinstance(atom, ProductAtom):
            return functools.reduce(np.multiply, (self._atom(factor, path) for factor in atom.factors))
        if isinstance(atom, Binary):
            a, b = self._index(atom.a, path), self._index(atom.b, path)
            return _INDEX_OPERATIONS[atom.op](a, np.maximum(b, 1) if atom.op in ("div", "mod") else b)
        assert isinstance(atom, Checked)
        return self._in_range(self.value(atom.value, path), atom.extent.const, path, atom.site.message)

    def _in_range(self, positions: Array, size: int, path: TakenBranches, message: str) -> Array:
        """Check positions along an axis.

        One that is out of range is an error if it is really read, and otherwise becomes 0.
        """
        outside = (positions < 0) | (positions >= size)
        if not outside.any():
            return positions
        self._reads_out_of_range += 1
        read = outside & self.live
        for depth, (condition, taken) in enumerate(path):
            read = read & (self.value(condition, path[:depth]) == taken)
        if read.any():
            raise Error(message)
        return np.where(outside, 0, positions)

    def _load(self, load: Expr, path: TakenBranches) -> Array:
        """Read a tensor at every point. A read that is linear in the variables and in range is a view, with no copy."""
        tensor, *indices = load.args
        array = self.arrays[tensor]
        if not indices:
            return array.reshape(self._unit) if self.variables else array
        inside = all(index.lo >= 0 and index.hi < size for index, size in zip(indices, array.shape, strict=True))
        if inside and is_linear(load):
            steps = [[index.coefficient(var) or 0 for index in indices] for var in self.variables]
            shape = [size if any(step) else 1 for size, step in zip(self.shape, steps, strict=True)]
            strides = [sum(a * b for a, b in zip(step, array.strides, strict=True)) for step in steps]
            starts = (x.const + sum(self._ranges[var].start * step for var, step in x.terms) for x in indices)
            first = array[tuple(slice(start, None) for start in starts)]
            bits = first.view(f"u{array.itemsize}")  # `as_strided` does not know every type of ml_dtypes.
            return as_strided(bits, shape, strides, writeable=False).view(array.dtype)
        return self._gather(tensor, indices, path)

    def _gather(self, tensor: Tensor, indices: Sequence[Index], path: TakenBranches) -> Array:
        array = self.arrays[tensor]
        places = self.places(tensor, indices, path)
        return np.asarray(array[places]) if array.size else np.zeros(self._unit, array.dtype)

    def places(self, tensor: Tensor, indices: Sequence[Index], path: TakenBranches) -> tuple[Array, ...]:
        """The positions that a load reads, as one array for each axis of the tensor."""
        places = []
        for axis, (index, size) in enumerate(zip(indices, self.arrays[tensor].shape, strict=True)):
            positions = self._index(index, path)
            if index.lo < 0 or index.hi >= size:
                positions = self._in_range(positions, size, path, f"a compute reads outside axis {axis} of {tensor}")
            places.append(positions)
        return tuple(places)


def is_linear(load: Expr) -> bool:
    return all(isinstance(atom, Var) for index in load.args[1:] for atom, _ in index.terms)


def _cast(values: Array, dtype: DType) -> Array:
    """Convert as a kernel does. A float that becomes an integer is truncated and saturated, and NaN becomes 0."""
    if dtype.is_storage_only and dtype.widened.is_integer:
        return _cast(values, dtype.widened).astype(dtype.numpy)
    if values.dtype.kind != "f" or not dtype.is_integer:
        return values.astype(dtype.numpy)
    low, high = values <= float(dtype.lowest), values >= float(dtype.highest)
    inside = np.where(low | high | np.isnan(values), 0, values).astype(dtype.numpy)
    return np.where(low, dtype.numpy.type(dtype.lowest), np.where(high, dtype.numpy.type(dtype.highest), inside))
