"""Sends graphs to other processes. Indices and expressions are interned, so each is made anew where it arrives."""

import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle
import xxhash

from tilewright.errors import Error
from tilewright.graph.graph import call_of, stages_of
from tilewright.ir import expr, index
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Atom, Binary, Checked, Dim, Index, Named, ProductAtom, Var
from tilewright.ir.tensor import Array, Compute, Constant, Counted, Tensor, placeholder, stages
from tilewright.tools.sandbox import Parcel


def pack(subject: object, nodes: Iterable[Tensor], *, counts: bool) -> Parcel:
    """`nodes` are the subject's, in order. Without `counts`, a size from data arrives as any other open size."""
    # With each part after those that it refers to, pickle does not recurse deeply.
    computes = (stage for node in nodes for stage in (*stages_of(node), *stages([node], call_of(node).inputs)))
    parts = [part for stage in dict.fromkeys(computes) for part in (*_inside_out(stage.values), stage)]
    named = index.definitions(dim for part in parts if isinstance(part, Compute) for dim in part.dims)
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.counts = counts
    try:
        pickler.dump([*named, *parts, subject])
    except (TypeError, cloudpickle.pickle.PicklingError) as problem:
        raise Error(f"the graph cannot be sent to a worker ({problem}); give its operators plain attributes") from None
    return Parcel(xxhash.xxh3_128_hexdigest(file.getbuffer()), file.getvalue())


def _inside_out(values: Sequence[Expr]) -> list[Expr]:
    return sorted(expr.walk(values), key=lambda part: part.depth)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    counts: bool

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Index):
            return _sum, ([(_recipe(atom), coef) for atom, coef in value.terms], value.const)
        if isinstance(value, Expr):
            return _expression, (value.op, value.dtype, value.args)
        if isinstance(value, Var):
            return type(value), (value.name, value.extent)
        if isinstance(value, Counted) and self.counts:
            return _counted, (value.name, value.message)
        if isinstance(value, Named):
            return _named, (value.definition, value.name)
        if isinstance(value, Dim):
            return _dim, (value.name,)
        if isinstance(value, Constant):
            return _constant, (value.read(),)
        return super().reducer_override(value)


_Recipe = Atom | tuple[Callable[..., Any], tuple[Any, ...]]


def _recipe(atom: Atom) -> _Recipe:
    """The normal form of a product, a minimum or a maximum depends on the order in which its atoms were made."""
    if isinstance(atom, ProductAtom):
        return index.volume, ([factor.index for factor in atom.factors],)
    if isinstance(atom, Binary):
        if atom.op in ("min", "max"):
            return index.minimum if atom.op == "min" else index.maximum, (atom.a, atom.b)
        return index.binary, (atom.op, atom.a, atom.b)
    return (index.checked, (atom.value, atom.extent, atom.site)) if isinstance(atom, Checked) else atom


def _sum(terms: list[tuple[_Recipe, int]], const: int) -> Index:
    parts = ((part.index if isinstance(part, Atom) else part[0](*part[1])) * coef for part, coef in terms)
    return sum(parts, index.as_index(const))


def _expression(op: str, dtype: DType, args: tuple[Any, ...]) -> Expr:
    return expr.const(args[0], dtype) if op == "const" else expr.make(op, dtype, *args)


def _dim(name: str) -> Atom | None:
    return index.dim(name).atom


def _named(definition: Index, name: str) -> Atom | None:
    """A definition that is one complex minimum, or the like, has been given its name on the way."""
    return definition.atom if isinstance(definition.atom, Named) else index.named(definition, name).atom


def _counted(name: str, message: str) -> Atom | None:
    """The tensor that gives the size is left behind. A graph has its own in `counts`."""
    size = Counted(name)
    size.count = placeholder((), DType.INT64, name)
    size.message = message
    return index.intern_dim(size).atom


def _constant(value: Array) -> Constant:
    return Constant(lambda: value)
