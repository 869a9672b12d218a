"""Chooses each operator's template, and gives it the layouts that it wants with as few transposes as possible.

A tensor is carried in whatever order of axes its producer left it. It may also have one axis cut into blocks, as
NCHW4c has. Operators that do not mind pass that form on, and explicit transposes only change the record of it. So
copies are made only where some consumer insists.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import ops
from tilewright.dispatch.template import Template
from tilewright.graph.chooser import Chooser
from tilewright.graph.fold import folded
from tilewright.graph.graph import Graph, call_of, is_constant, is_node
from tilewright.ir.index import volume
from tilewright.ir.operator import Role
from tilewright.ir.tensor import Call, Shape, Tensor
from tilewright.ops.definition import normalise_axes
from tilewright.ops.layouts import Layout
from tilewright.ops.movement import transposed_order
from tilewright.ops.reductions import reduced_axes
from tilewright.ops.windows import default_layout

_Order = tuple[int, ...]
_Block = tuple[int, int] | None
"""An axis, and the size of its blocks. The position within a block is then one more, last axis."""
_REDUCING = (Role.REDUCES, Role.REDUCES_IN_ORDER)


@dataclass(frozen=True)
class _Stored:
    """Axis `n` of `tensor` is axis `order[n]` of the tensor that it stands for."""

    tensor: Tensor
    order: _Order
    block: _Block = None
    is_wanted: bool = False
    """Whether a template chose the order. One that an explicit transpose left says nothing of what is fast."""

    @staticmethod
    def plain(tensor: Tensor) -> _Stored:
        return _Stored(tensor, tuple(range(tensor.ndim)))

    @property
    def is_plain(self) -> bool:
        return self.block is None and self.order == tuple(range(len(self.order)))


def settle_layouts(graph: Graph, chooser: Chooser) -> Graph:
    """Returns the new graph, with its `templates` filled in."""
    layouts = _Layouts()
    for node in graph.nodes:
        if node in layouts.stored:  # It was laid out with another result of its call.
            continue
        call = call_of(node)
        if len(call.outputs) == 1 and (chosen := chooser.choose(call)):
            template, wanted = chosen
            results = [layouts.for_template(node, wanted)]
            layouts.templates[results[0].tensor] = template
        else:
            results = layouts.passed_on(node) or layouts.plain(call)
        layouts.stored.update((old, new) for old, new in zip(call.outputs, results, strict=True) if old.call is call)
    settled = graph.with_results(lambda result: layouts.in_order(result, range(result.ndim)))
    settled.templates = layouts.templates
    return settled


class _Layouts:
    def __init__(self) -> None:
        self.stored: dict[Tensor, _Stored] = {}
        self.templates: dict[Tensor, Template] = {}
        self._copies: dict[tuple[Tensor, _Order, _Block, _Block], Tensor] = {}

    def of(self, tensor: Tensor) -> _Stored:
        return self.stored.get(tensor) or _Stored.plain(tensor)

    def in_order(self, tensor: Tensor, order: Sequence[int], block: _Block = None) -> Tensor:
        """`tensor` in this form, after leading axes of 1 are added as broadcasting would."""
        stored = self.of(tensor)
        added = len(order) - tensor.ndim
        if block is not None and (*[1] * added, *tensor.shape)[block[0]] == 1:
            source = ops.expand_dims(self.in_order(tensor, order), -1)
        else:
            source = ops.expand_dims(stored.tensor, range(added)) if added else stored.tensor
            current = (*range(added), *(axis + added for axis in stored.order))
            own_block = stored.block and (stored.block[0] + added, stored.block[1])
            source = self._copy(_Stored(source, current, own_block), order, block)
        return folded(source) if is_constant(stored.tensor) and is_node(source) else source

    def _copy(self, stored: _Stored, order: Sequence[int], block: _Block) -> Tensor:
        """Each copy is made once, however many tensors it stands for."""
        source = stored.tensor
        axes = tuple(map(stored.order.index, order))
        if tuple(order) == stored.order and block == stored.block:
            return source
        key = source, axes, _placed(stored.block, stored.order), _placed(block, order)
        if key not in self._copies:
            if stored.block or block:
                self._copies[key] = ops.layout_transform(source, _text(stored.order, stored.block), _text(order, block))
            else:
                self._copies[key] = ops.transpose(source, axes)
        return self._copies[key]

    def plain(self, call: Call) -> list[_Stored]:
        """The call's results, from inputs in the order in which they were written."""
        inputs = tuple(self.in_order(x, range(x.ndim)) for x in call.inputs)
        results = call.outputs if inputs == call.inputs else call.definition.applied(inputs, call.label)
        return [*map(_Stored.plain, results)]

    def for_template(self, node: Tensor, wanted: dict[str, str]) -> _Stored:
        call = call_of(node)
        if not wanted:
            return self.plain(call)[0]
        data, *others = call.inputs
        layout = call.attrs["layout"] or default_layout(call.op, data)
        if "layout" not in wanted and self.of(data).block is None:
            wanted = {**wanted, "layout": "".join(layout[axis] for axis in self.of(data).order)}
        new_layout = wanted.get("layout", layout)
        inputs = [self.in_order(data, *_form(new_layout, layout))]
        inputs += [self.in_order(other, range(other.ndim)) for other in others]
        out_layout = call.attrs.get("out_layout", layout)
        new_out_layout = wanted.get("out_layout", call.attrs.get("out_layout", new_layout))
        return _Stored(call.apply(inputs, **wanted), *_form(new_out_layout, out_layout), is_wanted=True)

    def passed_on(self, node: Tensor) -> list[_Stored] | None:
        """The results of the node's call in the order of its input, if its operator can work that way."""
        call = call_of(node)
        if call.role is Role.TRANSPOSES:
            source = self.of(call.inputs[0])
            axes = transposed_order(call.attrs["axes"], node.ndim)
            return [_Stored(source.tensor, tuple(map(axes.index, source.order)), _placed(source.block, axes))]
        if call.role is Role.CONSUMES_ALL:
            return [_Stored.plain(call.apply([self.of(call.inputs[0]).tensor]))]
        if call.role in (Role.RESHAPES, Role.CHANGES_LAYOUT):
            result = self._reshaped(node) if call.role is Role.RESHAPES else self._transformed(call)
            return None if result is None else [result]
        lead = self._lead(node)
        return None if lead is None else self._following(call, lead)

    def _lead(self, node: Tensor) -> Tensor | None:
        """The input whose form a node should take: one that a template chose, or else one that all its peers have."""
        call = call_of(node)
        rank = max((source.ndim for source in call.inputs), default=0)
        moved = [x for x in call.inputs if x.ndim == rank and x in self.stored and not self.stored[x].is_plain]
        wanted = [x for x in moved if self.stored[x].is_wanted]
        peers = [self.of(x) for x in call.inputs if x.shape == node.shape and not is_constant(x)]
        agree = call.elementwise and len({(peer.order, peer.block) for peer in peers}) == 1
        leads = wanted or [x for x in moved if agree and x.shape == node.shape]
        return min(leads, key=lambda x: x.shape != node.shape, default=None)

    def _following(self, call: Call, lead: Tensor) -> list[_Stored] | None:
        """The call with all its inputs in the form of `lead`."""
        order = self.stored[lead].order
        block = self.stored[lead].block
        if block is not None and not _suits_blocks(call, lead, *block):
            return None
        attrs: dict[str, Any] = {}
        kept: Sequence[int] = order
        if call.role is Role.ALONG:
            axes = [order.index(axis) for axis in _worked_axes(call)]
            attrs["axis"] = axes[0] if len(axes) == 1 else axes
        elif call.role is Role.PER_AXIS:
            for key, neutral in call.definition.operator.neutral.items():
                attrs[key] = call.attrs[key] and [call.attrs[key][axis] for axis in order] + [neutral] * bool(block)
        elif call.role in _REDUCING:
            reduced = reduced_axes(call.op, call.inputs[0], call.attrs["axis"], call.attrs["exclude"])
            attrs["exclude"] = False
            attrs["axis"] = [order.index(axis) for axis in reduced]
            if call.role is Role.REDUCES_IN_ORDER and attrs["axis"] != sorted(attrs["axis"]):
                return None
            kept = [axis for axis in order if call.attrs["keepdims"] or axis not in reduced]
        elif not call.elementwise:
            return None
        results = call.definition.applied([self.in_order(x, order, block) for x in call.inputs], call.label, **attrs)
        left = sorted(kept)
        new_order = tuple(map(left.index, kept))
        return [_Stored(result, new_order, _placed(block, left), self.stored[lead].is_wanted) for result in results]

    def _reshaped(self, node: Tensor) -> _Stored | None:
        """Splitting axes, and merging those that are stored side by side, needs no copy in any order."""
        call = call_of(node)
        (x,) = call.inputs
        source = self.of(call.inputs[0])
        moving = [axis for axis in source.order if x.shape[axis] != 1]
        if source.block or moving == sorted(moving) or 0 in x.shape or not (runs := _runs(x.shape, node.shape)):
            return None
        places = [[moving.index(axis) for axis in old] for old, _ in runs]
        if any(at != list(range(at[0], at[0] + len(at))) for at in places):
            return None
        order = [axis for _, (_, new) in sorted(zip(places, runs, strict=True)) for axis in new]
        # An axis of 1 goes where a batch or a spatial axis would: first if it leads, or else beside its neighbour.
        lead = min(order)
        last = max(order)
        for axis in range(last, lead, -1):
            if axis not in order:
                order.insert(order.index(axis + 1), axis)
        order[order.index(last) + 1 : order.index(last) + 1] = range(last + 1, node.ndim)
        order[:0] = range(lead)
        result = ops.reshape(source.tensor, [node.shape[axis] for axis in order])
        call_of(result).label = call.label
        return _Stored(result, tuple(order), None, source.is_wanted)

    def _transformed(self, call: Call) -> _Stored | None:
        """Making or undoing one last block is, like a transpose, only a change of record."""
        (x,) = call.inputs
        (old, new) = (Layout.parse(call.op, call.attrs[key]) for key in ("source", "destination"))
        blocked, plain = (old, new) if old.blocks else (new, old)
        if plain.blocks or len(blocked.blocks) != 1 or blocked.letters[-1].isupper() or 1 in blocked.blocks.values():
            return None
        if old.blocks:
            return _Stored(self.in_order(x, range(x.ndim)), *_form(old.text, new.text))
        return _Stored.plain(self.in_order(x, *_form(new.text, old.text)))


def _runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape, without the axes of 1."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    runs = []
    while left or right:
        ends = itertools.product(range(1, len(left) + 1), range(1, len(right) + 1))
        same = ((i, j) for i, j in ends if volume(old[a] for a in left[:i]) == volume(new[a] for a in right[:j]))
        if (found := next(same, None)) is None:
            return []
        runs.append((left[: found[0]], right[: found[1]]))
        left, right = left[found[0] :], right[found[1] :]
    return runs


def _placed(block: _Block, axes: Sequence[int]) -> _Block:
    """A block, with its axis named by its place among `axes`."""
    return block and (axes.index(block[0]), block[1])


def _worked_axes(call: Call) -> Sequence[int]:
    rank = call.inputs[0].ndim
    axis = call.attrs["axis"]
    return range(len(call.attrs.get("start", range(rank)))) if axis is None else normalise_axes(call.op, axis, rank)


def _form(text: str, base: str) -> tuple[_Order, _Block]:
    """A layout, as an order of the axes of a plain one and a block."""
    layout = Layout.parse("layout", text)
    block = next(((base.index(letter), size) for letter, size in layout.blocks.items()), None)
    return tuple(map(base.index, layout.plain)), block


def _text(order: Sequence[int], block: _Block) -> str:
    return "".join(chr(ord("A") + axis) for axis in order) + (f"{block[1]}{chr(ord('a') + block[0])}" if block else "")


def _suits_blocks(call: Call, lead: Tensor, axis: int, size: int) -> bool:
    """Whether an operator that takes any order of axes also takes this axis of `lead` in blocks."""
    lengths = [x.shape[axis - lead.ndim] if x.ndim >= lead.ndim - axis else 1 for x in call.inputs]
    if call.role is Role.ALONG and len(call.inputs) > 1:  # Whole blocks can be joined, as `concat` does.
        return all(isinstance(length, int) and length % size == 0 for length in lengths)
    if call.role is Role.ALONG:
        return axis not in _worked_axes(call)
    if call.role is Role.PER_AXIS:
        neutral = call.definition.operator.neutral
        return all(not call.attrs[key] or call.attrs[key][axis] == same for key, same in neutral.items())
    if call.role in _REDUCING:
        return axis not in reduced_axes(call.op, lead, call.attrs["axis"], call.attrs["exclude"])
    return all(length in (1, lead.shape[axis]) for length in lengths)
