"""Chooses each operator's template, and gives it the layouts that it wants with as few transposes as possible.

A tensor is carried in whatever order of axes its producer left it. Operators that do not mind pass that order on,
and explicit transposes only change the record of it. So copies are made only where some consumer insists.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import ops
from tilewright.dispatch.template import Template
from tilewright.graph.fold import folded
from tilewright.graph.graph import Graph, call_of, is_constant, is_node, reapply
from tilewright.ir.tensor import Call, Tensor
from tilewright.ops.definition import normalise_axes
from tilewright.ops.reductions import reduced_axes
from tilewright.ops.windows import default_layout

Order = tuple[int, ...]
Choose = Callable[[Call], tuple[Template, dict[str, str]] | None]


@dataclass(frozen=True)
class _Stored:
    """Axis `n` of `tensor` is axis `order[n]` of the tensor that it stands for."""

    tensor: Tensor
    order: Order
    is_wanted: bool = False
    """Whether a template chose the order. One that an explicit transpose left says nothing of what is fast."""

    @staticmethod
    def plain(tensor: Tensor) -> _Stored:
        return _Stored(tensor, tuple(range(tensor.ndim)))

    @property
    def is_plain(self) -> bool:
        return self.order == tuple(range(len(self.order)))


def settle_layouts(graph: Graph, choose: Choose) -> tuple[Graph, dict[Tensor, Template]]:
    """Returns the new graph, and the template for each of its nodes that has one."""
    layouts = _Layouts()
    for node in graph.nodes:
        call = call_of(node)
        if chosen := choose(call):
            layouts.stored[node] = result = layouts.for_template(node, chosen[1])
            layouts.templates[result.tensor] = chosen[0]
        else:
            layouts.stored[node] = layouts.passed_on(node) or layouts.plain(node)
    return graph.with_results(lambda result: layouts.in_order(result, range(result.ndim))), layouts.templates


class _Layouts:
    def __init__(self) -> None:
        self.stored: dict[Tensor, _Stored] = {}
        self.templates: dict[Tensor, Template] = {}
        self._copies: dict[tuple[Tensor, Order], Tensor] = {}

    def of(self, tensor: Tensor) -> _Stored:
        return self.stored.get(tensor) or _Stored.plain(tensor)

    def in_order(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        """`tensor` with its axes in this order, after leading axes of 1 are added as broadcasting would."""
        stored, added = self.of(tensor), len(order) - tensor.ndim
        source = ops.expand_dims(stored.tensor, range(added)) if added else stored.tensor
        current = [*range(added), *(axis + added for axis in stored.order)]
        axes = tuple(map(current.index, order))
        if axes != tuple(range(len(axes))):
            if (source, axes) not in self._copies:
                self._copies[source, axes] = ops.transpose(source, axes)
            source = self._copies[source, axes]
        return folded(source) if is_constant(stored.tensor) and is_node(source) else source

    def plain(self, node: Tensor) -> _Stored:
        return _Stored.plain(reapply(node, [self.in_order(x, range(x.ndim)) for x in call_of(node).inputs]))

    def for_template(self, node: Tensor, wanted: dict[str, str]) -> _Stored:
        if not wanted:
            return self.plain(node)
        call = call_of(node)
        data, *others = call.inputs
        layout = call.attrs["layout"] or default_layout(call.op, data)
        new_layout = wanted.get("layout", layout)
        inputs = [self.in_order(data, [layout.index(letter) for letter in new_layout])]
        inputs += [self.in_order(other, range(other.ndim)) for other in others]
        out_layout = call.attrs.get("out_layout", layout)
        new_out_layout = wanted.get("out_layout", call.attrs.get("out_layout", new_layout))
        return _Stored(call.apply(inputs, **wanted), tuple(map(out_layout.index, new_out_layout)), is_wanted=True)

    def passed_on(self, node: Tensor) -> _Stored | None:
        """The node in the order of its input, if its operator can work that way."""
        call = call_of(node)
        if call.op == "transpose":
            source, axes = self.of(call.inputs[0]), call.attrs["axes"]
            axes = range(node.ndim)[::-1] if axes is None else normalise_axes(call.op, axes, node.ndim)
            return _Stored(source.tensor, tuple(map(axes.index, source.order)))
        rank = max((source.ndim for source in call.inputs), default=0)
        moved = [x for x in call.inputs if x.ndim == rank and x in self.stored and not self.stored[x].is_plain]
        wanted = [x for x in moved if self.stored[x].is_wanted]
        peers = [x for x in call.inputs if x.shape == node.shape and not is_constant(x)]
        if not wanted and not (moved and call.elementwise and len({self.of(x).order for x in peers}) == 1):
            return None
        moved = wanted or moved
        order = self.stored[next((x for x in moved if x.shape == node.shape), moved[0])].order
        attrs: dict[str, Any] = {}
        out_order = order
        if call.op in ("concat", "softmax"):
            axes = [order.index(axis) for axis in normalise_axes(call.op, call.attrs["axis"], rank)]
            attrs["axis"] = axes[0] if len(axes) == 1 else axes
        elif call.op == "pad":
            attrs["widths"] = [call.attrs["widths"][axis] for axis in order]
        elif call.op in ("sum", "prod", "mean", "variance", "max", "min", "all", "any", "argmax", "argmin"):
            reduced = reduced_axes(call.op, call.inputs[0], call.attrs["axis"], call.attrs["exclude"])
            attrs["exclude"], attrs["axis"] = False, [order.index(axis) for axis in reduced]
            if call.op.startswith("arg") and attrs["axis"] != sorted(attrs["axis"]):
                return None
            kept = [axis for axis in order if call.attrs["keepdims"] or axis not in reduced]
            out_order = tuple(map(sorted(kept).index, kept))
        elif not call.elementwise:
            return None
        return _Stored(call.apply([self.in_order(x, order) for x in call.inputs], **attrs), out_order, bool(wanted))
