"""Turns pairs of an input and an output into state, which a run updates in place.

    present = concat([past, new], axis)    ->    updated = write_at(buffer, new, axis, length)
                                                 present = first_positions(updated, axis, length + n)

`buffer` is an input with room to spare along the axis, and `updated` is written over it. Its layout is ours to choose:
the keys of a `span_attention` lie in tiles. A scatter into `past` is done over that input as it stands. Any other pair
stays an input and an output, and `runtime/state.py` feeds the one from the other.
"""

import copy
from collections.abc import Container, Sequence
from typing import NamedTuple

from tilewright import ops
from tilewright.graph.cached_attention import gather_cached_attention
from tilewright.graph.graph import Graph, call_of, is_node, made_by, stages_of
from tilewright.ir.dtype import DType
from tilewright.ir.index import Dim, Named, Size, as_index, dim, given_dims
from tilewright.ir.state_layout import TILE
from tilewright.ir.tensor import Counted, Tensor, placeholder
from tilewright.ops.elementwise import converted
from tilewright.ops.state import first_positions, write_after, write_at
from tilewright.runtime.options import Options
from tilewright.runtime.plan import InPlaceState


class _Growth(NamedTuple):
    """How an output is an input with more positions along an axis."""

    axis: int
    new: Tensor
    kept: Tensor | None = None
    """After how many positions each entry of a batch takes the new ones, if not after all."""


def with_state(graph: Graph, options: Options) -> Graph:
    """The graph for the pairs in `options.state`, each of an input's name and that of its next value."""
    pairs = options.state
    caches = {graph.outputs[present] for past, present in pairs if _growth(graph.inputs[past], graph.outputs[present])}
    graph = gather_cached_attention(graph, caches)
    stateful = copy.copy(graph)
    stateful.inputs = dict(graph.inputs)
    stateful.outputs = dict(graph.outputs)
    stateful.updates = {}
    readers = graph.readers()
    keys = {_before_cast(call.inputs[1]) for node in graph.nodes if (call := made_by(node, "span_attention"))}
    needed = _sizes_needed(graph, {graph.outputs[present] for _, present in pairs})
    replacements: dict[Tensor, Tensor] = {}
    described = []
    for input_name, output_name in pairs:
        past, present = graph.inputs[input_name], graph.outputs[output_name]
        if (growth := _growth(past, present)) is not None:
            axis = growth.axis
            is_narrowed = options.state_precision == "float16" and past.dtype is DType.FLOAT32
            is_tiled = present in keys and axis == 2
            lengths = as_index(past.shape[axis]), as_index(present.shape[axis])
            kept = InPlaceState(input_name, axis, *lengths, is_tiled, is_narrowed)
            buffer = _buffer_for(kept, _settled_shape(past, growth, needed), past)
            updated = _appended(buffer, kept, growth)
            call_of(updated).label = call_of(present).label
            # The old positions never change, so their readers need not run before the update.
            for old, source, length in ((past, buffer, kept.length), (present, updated, kept.next_length)):
                replacements[old] = converted(first_positions(source, axis, length, is_tiled=is_tiled), past.dtype)
            stateful.inputs[input_name] = buffer
            stateful.updates[buffer] = updated
            described.append(kept)
        elif _overwrites(present, past) and readers[past] == [present]:
            stateful.updates[past] = present
            described.append(InPlaceState(input_name))
        else:
            continue
        del stateful.outputs[output_name]
    stateful.state = tuple(described)
    return stateful.substituted(replacements)


def _growth(past: Tensor, present: Tensor) -> _Growth | None:
    """How `present` is `past` and then more, along an axis whose length is an open size of its own."""
    growth = None
    if concat := made_by(present, "concat"):
        axis = concat.attrs["axis"] % present.ndim
        first, *parts = _joined_parts(present, axis)
        if _before_reshape(first, axis) is past and parts:
            growth = _Growth(axis, parts[0] if len(parts) == 1 else ops.concat(parts, axis))
    elif (append := made_by(present, "append_to_cache")) and append.inputs[0] is past:
        growth = _Growth(2, *append.inputs[1:]) if present.shape[2] != past.shape[2] else None
    if growth is None:
        return None
    length = as_index(past.shape[growth.axis]).atom
    if not isinstance(length, Dim) or isinstance(length, Named) or past.shape.count(length.index) > 1:
        return None
    grows_by_data = any(isinstance(size, Counted) for size in given_dims(as_index(present.shape[growth.axis]).uses))
    return None if grows_by_data else growth


def _before_reshape(x: Tensor, axis: int) -> Tensor:
    """A converter may reshape a cache only to give its open sizes the names or the values that the new part has."""
    source = call.inputs[0] if (call := made_by(x, "reshape")) else x
    if source.ndim != x.ndim or source.shape[axis] != x.shape[axis]:
        return x
    is_renamed = all(
        old == new or (not isinstance(old, int) and (isinstance(new, int) or new not in source.shape))
        for old, new in zip(source.shape, x.shape, strict=True)
    )
    return source if is_renamed else x


def _before_cast(x: Tensor) -> Tensor:
    return call.inputs[0] if (call := made_by(x, "cast")) else x


def _sizes_needed(graph: Graph, presents: Container[Tensor]) -> set[Dim]:
    """The open sizes that the graph uses, other than to append to its state."""
    readers = graph.readers()
    nodes = (
        node
        for node in graph.nodes
        if node not in presents and not (made_by(node, "reshape") and all(x in presents for x in readers[node]))
    )
    return given_dims(size for node in nodes for stage in stages_of(node) for size in stage.dims)


def _settled_shape(past: Tensor, growth: _Growth, needed: set[Dim]) -> list[Size]:
    """The shape of a cache, in which an open size that only it has gives way to that of its new part."""
    shape = []
    for axis, (own, new) in enumerate(zip(past.shape, growth.new.shape, strict=True)):
        is_spare = not isinstance(own, int) and needed.isdisjoint(given_dims(own.uses))
        shape.append(new if is_spare and axis != growth.axis else own)
    return shape


def _buffer_for(kept: InPlaceState, shape: Sequence[Size], past: Tensor) -> Tensor:
    dtype = DType.FLOAT16 if kept.is_narrowed else past.dtype
    if kept.is_tiled:
        return placeholder([*shape[:-2], dim(f"tiles of {kept.length}"), shape[-1], TILE], dtype, past.name)
    room = [dim(f"capacity of {kept.length}") if axis == kept.axis else size for axis, size in enumerate(shape)]
    return placeholder(room, dtype, past.name)


def _appended(buffer: Tensor, kept: InPlaceState, growth: _Growth) -> Tensor:
    new = converted(growth.new, buffer.dtype)
    if growth.kept is None:
        return write_at(buffer, new, growth.axis, kept.length, is_tiled=kept.is_tiled)
    return write_after(buffer, new, growth.kept, kept.length, kept.next_length, is_tiled=kept.is_tiled)


def _joined_parts(whole: Tensor, axis: int) -> list[Tensor]:
    """The tensors that `whole` joins along an axis. Exporters may join the first of them in steps, or with nothing."""
    first = whole
    others: list[Tensor] = []
    while (concat := made_by(first, "concat")) and concat.attrs["axis"] % whole.ndim == axis:
        first = concat.inputs[0]
        others[:0] = concat.inputs[1:]
    return [first, *others]


def _overwrites(present: Tensor, past: Tensor) -> bool:
    return is_node(present) and call_of(present).aliases.get(present) is past
