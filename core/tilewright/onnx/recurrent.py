"""Converters for the recurrent layers."""

import inspect
from typing import Any

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node, converts
from tilewright.ops.recurrence import ACTIVATIONS, Activation


@converts("RNN", "GRU", "LSTM")
def _recurrent(node: Node) -> tuple[Tensor, ...]:
    kind = node.op_type.lower()
    is_batch_first = node.choice("layout", 0, 1)

    def swapped(x: Tensor) -> Tensor:
        return ops.transpose(x, [1, 0, 2]) if is_batch_first else x

    options = layer_options(node, kind, node[2])
    options |= {state: swapped(options[state]) for state in ("hidden", "cell") if options[state] is not None}
    output, *states = ops.recurrent(kind, swapped(node[0]), node[1], node[2], node.optional(3), **options)
    output = ops.transpose(output, [2, 0, 1, 3]) if is_batch_first else output
    return output, *(swapped(state) for state in states if state is not None)


def layer_options(node: Node, kind: str, r: Tensor) -> dict[str, Any]:
    """The keyword arguments of `ops.recurrent`, for a node whose recurrent weights are `r`."""
    units = node.attribute("hidden_size", int, None)
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    if units is not None and any(isinstance(size, int) and size != units for size in r.shape[-1:]):
        raise Error(f"its hidden_size is {units}, but its R has the shape {list(node[2].shape)}")
    if (clip := node.attribute("clip", float, None)) is not None and not clip > 0:
        raise Error(f"its clip must be positive, not {clip}")
    return {
        "lengths": node.optional(4),
        "hidden": node.optional(5),
        "cell": node.optional(6),
        "peepholes": node.optional(7),
        "direction": direction,
        "activations": _activations(node, direction),
        "clip": clip,
        "coupled": kind == "lstm" and node.attribute("input_forget", bool, False),
        "resets_product": kind == "gru" and node.attribute("linear_before_reset", bool, False),
    }


def _activations(node: Node, direction: str) -> list[Activation] | None:
    """The node's activation functions. Each one that has an alpha or a beta takes the next of those that are listed.

    If none is left and the function has no default, it takes 0, as in ONNX Runtime.
    """
    names = node.attribute("activations", list[str], None)
    listed = {key: node.attribute(f"activation_{key}", list[float], []) for key in ("alpha", "beta")}
    if names is None:
        return None
    if node.op_type == "RNN" and direction != "bidirectional" and len(names) == 2:  # ONNX's default lists two.
        names = names[:1]
    chosen: list[Activation] = []
    for name in map(str.lower, names):
        if name not in ACTIVATIONS:
            raise Error(f"there is no activation '{name}'; they are {', '.join(ACTIVATIONS)}")
        _, *parameters = inspect.signature(ACTIVATIONS[name]).parameters.values()
        values = [listed[each.name].pop(0) if listed[each.name] else each.default for each in parameters]
        chosen.append((name, *(0.0 if value is inspect.Parameter.empty else value for value in values)))
    return chosen
