"""Turns pairs of an input and an output into state, which a run updates in place.

    present = concat([past, new], axis)    ->    updated = write_at(buffer, new, axis, length)
                                                 present = first_positions(updated, axis, length + n)

`buffer` is an input with room to spare along the axis, and `updated` is written over it. A scatter into `past` is done
over that input as it stands. Any other pair stays an input and an output, and `runtime/state.py` feeds the one from
the other.
"""

import copy
from collections.abc import Sequence

from tilewright import ops
from tilewright.graph.graph import Graph, call_of, is_node, made_by
from tilewright.ir.index import Dim, Named, as_index, dim, given_dims
from tilewright.ir.tensor import Counted, Tensor, placeholder
from tilewright.ops.state import first_positions, write_at
from tilewright.runtime.plan import InPlaceState


def with_state(graph: Graph, pairs: Sequence[tuple[str, str]]) -> Graph:
    """Each pair has the name of an input, and that of the output which is its next value."""
    stateful = copy.copy(graph)
    stateful.inputs = dict(graph.inputs)
    stateful.outputs = dict(graph.outputs)
    stateful.updates = {}
    readers = graph.readers()
    replacements: dict[Tensor, Tensor] = {}
    described = []
    for input_name, output_name in pairs:
        past, present = graph.inputs[input_name], graph.outputs[output_name]
        if (axis := _appended_axis(past, present)) is not None:
            length = as_index(past.shape[axis])
            capacity = dim(f"capacity of {length}")
            buffer = placeholder([*past.shape[:axis], capacity, *past.shape[axis + 1 :]], past.dtype, past.name)
            _, *parts = _joined_parts(present, axis)
            updated = write_at(buffer, parts[0] if len(parts) == 1 else ops.concat(parts, axis), axis, length)
            call_of(updated).label = call_of(present).label
            # The old positions never change, so their readers need not run before the update.
            replacements[past] = first_positions(buffer, axis, length)
            replacements[present] = first_positions(updated, axis, present.shape[axis])
            stateful.inputs[input_name] = buffer
            stateful.updates[buffer] = updated
            described.append(InPlaceState(input_name, axis, length, as_index(present.shape[axis])))
        elif _overwrites(present, past) and readers[past] == [present]:
            stateful.updates[past] = present
            described.append(InPlaceState(input_name))
        else:
            continue
        del stateful.outputs[output_name]
    stateful.state = tuple(described)
    return stateful.substituted(replacements)


def _appended_axis(past: Tensor, present: Tensor) -> int | None:
    """The axis along which `present` is `past` and then more, if its length is an open size of its own."""
    concat = made_by(present, "concat")
    if concat is None:
        return None
    axis: int = concat.attrs["axis"] % present.ndim
    first, *others = _joined_parts(present, axis)
    if first is not past or not others:
        return None
    length = as_index(past.shape[axis]).atom
    if not isinstance(length, Dim) or isinstance(length, Named) or past.shape.count(length.index) > 1:
        return None
    grows_by_data = any(isinstance(size, Counted) for size in given_dims(as_index(present.shape[axis]).uses))
    return None if grows_by_data else axis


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
