"""NumPy's broadcasting, for symbolic sizes too."""

import itertools
from collections.abc import Callable, Sequence

from tilewright.errors import Error
from tilewright.ir import expr, index
from tilewright.ir.compute import compute, require
from tilewright.ir.expr import Operand
from tilewright.ir.index import ZERO, Index, Named, Size, abbreviated, as_index, binary_of, factors_of
from tilewright.ir.tensor import Check, Shape, Tensor, as_shape
from tilewright.ops.definition import operator

TensorOrNumber = Tensor | float
_PLAIN_COMPLEXITY = 7
"""The complexity of two plain sizes broadcast together. A longer size is hard to read, and gets a name."""
_MOST_RECALLED = 16
"""How many earlier broadcasts are searched for a size that is being broadcast again."""


def broadcast_shapes(op: str, shapes: Sequence[Shape]) -> tuple[Shape, list[Check]]:
    """The shape that some shapes broadcast to, and the checks that a run must make on their sizes.

    A symbolic size may turn out to be 1, and is then broadcast like any other.
    """
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    checks = []
    for shape in shapes:
        for axis, size in enumerate(shape, start=rank - len(shape)):
            other = result[axis]
            if _is_unit(other, size):
                result[axis] = size
                continue
            if _is_unit(size, other) or size == other:
                continue
            message = f"{op}: the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast"
            if cap := _cap(size, other) or _cap(other, size):
                result[axis] = other if _cap(size, other) else size
                checks.append(require(as_index(result[axis]) <= cap, f"{message}: {result[axis]} can be at most {cap}"))
                continue
            if _is_window(size, other) or _is_window(other, size):
                window, whole = (size, other) if _is_window(size, other) else (other, size)
                checks.append(require(expr.equal(window, whole) | expr.equal(window, 1), message))
                result[axis] = whole
                continue
            checks.append(require(expr.equal(size, other) | expr.equal(size, 1) | expr.equal(other, 1), message))
            if isinstance(size, int):
                result[axis] = size
            elif not isinstance(other, int) and not _includes(other, size):
                result[axis] = size if _includes(size, other) else _whichever_is_not_one(size, other)
    return tuple(result), checks


def _whichever_is_not_one(a: Index, b: Index) -> Size:
    """A size that equals whichever of two broadcast sizes is not 1, even if that one is 0."""
    size = index.maximum(a, b) * index.minimum(index.minimum(a, b), 1)
    is_long = size.complexity > _PLAIN_COMPLEXITY and size.atom is not None and size not in (a, b)
    return index.named(size) if is_long else abbreviated(size)


def _includes(size: Index, part: Index) -> bool:
    """Whether `size` came from broadcasting all the sizes that `part` came from. It is then 1 only if `part` is."""
    members = _members(size)
    pair = _broadcast_pair(part)
    return part in members or (pair is not None and all(member in members for member in pair))


def _members(size: Index) -> list[Index]:
    """The size itself, the two that were broadcast to make it, those that made them, and so on."""
    members = [size]
    for member in itertools.islice(members, _MOST_RECALLED):
        members += _broadcast_pair(member) or ()
    return members


def _broadcast_pair(size: Index) -> tuple[Index, Index] | None:
    """The two sizes that were broadcast to make this one, if its form shows them."""
    atom = size.atom
    if isinstance(atom, Named):
        atom = atom.definition.atom
    for factor in map(binary_of, () if atom is None else factors_of(atom)):
        if factor and factor.op == "max" and _whichever_is_not_one(factor.a, factor.b) is size:
            return factor.a, factor.b
    return None


def _is_unit(size: Size, other: Size) -> bool:
    """Whether `size` always gives way to `other`: it is 1, or 0 only if `other` is, as the length of `x[-1:]` is."""
    return size == 1 or (not isinstance(size, int) and size is index.minimum(other, 1))


def _cap(size: Size, other: Size) -> int:
    """The constant `cap` if `size` is `min(other, cap)` for a cap above 1, and otherwise 0.

    A slice of a table has such a size, and it broadcasts with `other` only if the two are equal.
    """
    atom = binary_of(as_index(size).atom)
    if atom and atom.op == "min" and other in (atom.a, atom.b):
        cap = atom.b if other is atom.a else atom.a
        return cap.const if not cap.terms and cap.const > 1 else 0
    return 0


def _is_window(size: Size, other: Size) -> bool:
    """Whether `size` is the length of `table[start : start + other]`, which is `other` unless the table ends first.

    A decoder cuts its causal mask out of a table in this way. A window that lies wholly past the end is refused.
    """
    ends = {sign: binary_of(atom) for atom, sign in as_index(size).terms}
    stop = ends.get(1)
    if stop is None or stop.op != "min" or isinstance(other, int):
        return False
    end, cap = (stop.a, stop.b) if stop.a.terms else (stop.b, stop.a)
    return not cap.terms and size is index.minimum(end, cap) - index.minimum(end - other, cap)


def broadcast_positions(source: Sequence[Size], shape: Sequence[Size], at: Sequence[Index]) -> list[Index]:
    """The element of a `source` shape that lands at `at` when it is broadcast to `shape`."""
    skipped = len(shape) - len(source)
    positions = []
    for size, full, position in zip(source, shape[skipped:], at[skipped:], strict=True):
        if _is_unit(size, full):
            positions.append(ZERO)
        elif size == full or _cap(size, full) or isinstance(size, int):
            positions.append(position)
        else:
            positions.append(position * index.minimum(size - 1, 1))
    return positions


def map_elements(op: str, function: Callable[..., Operand], *values: TensorOrNumber) -> Tensor:
    """Broadcast the tensors among `values` against each other, and apply `function` to their elements."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors:
        raise Error(f"{op}: at least one operand must be a tensor; wrap values in tw.constant")
    shape, checks = broadcast_shapes(op, [tensor.shape for tensor in tensors])

    def element(*at: Index) -> Operand:
        return function(*(x[broadcast_positions(x.shape, shape, at)] if isinstance(x, Tensor) else x for x in values))

    return compute(shape, element, name=op, axes=[f"i{n}" for n in range(len(shape))], checks=checks, in_bounds=True)


@operator()
def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Broadcast `x` and `shape` against each other, so that a 1 in either takes the other's size."""
    full, checks = broadcast_shapes("broadcast_to", [x.shape, as_shape(shape, "broadcast_to")])
    return compute(
        full, lambda *at: x[broadcast_positions(x.shape, full, at)], name="broadcast_to", checks=checks, in_bounds=True
    )
