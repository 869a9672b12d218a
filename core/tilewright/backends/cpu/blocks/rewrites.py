"""Turns products and lookups of block-quantised weights into the operators that read them packed.

    dense(round_to_int8(x), w)                                  ->  block_dense(x, packed(w))
    silu(dense(round_to_int8(x), g)) * dense(round_to_int8(x), u)  ->  block_dense(x, packed(g, u), gate=...)
    take(w, indices)                                            ->  block_rows(indices, packed(w))

They run last, so that products which share their data have been merged already.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright import ops
from tilewright.backends.cpu.blocks.micro_kernels import block_kernels_for
from tilewright.backends.cpu.blocks.packing import can_pack, pack, padded_to
from tilewright.backends.cpu.blocks.panels import PANEL, STEP, Panels
from tilewright.backends.cpu.blocks.product import block_dense, block_rows
from tilewright.dispatch.rewrites import Chain, Const, Match, OneOf, Op, Value, rewrite
from tilewright.graph.block_weights import BlockWeights, block_weights, joined
from tilewright.graph.graph import call_of, is_constant, made_by
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_index
from tilewright.ir.tensor import Tensor
from tilewright.ops.composite import Operation, record
from tilewright.target import Target


def _product(name: str) -> Op:
    rounded = Op("round_to_int8", Value("x"), shared=True)
    return Op("dense", rounded, Const(f"{name}_weights"), name=name, out_dtype=DType.FLOAT32)


_GATED = Op("multiply", Chain(_product("gate"), "after_gate"), Chain(_product("up"), "after_up"))


@rewrite("gate_block_products", _GATED, phase="laid_out", target="cpu")
def gate_block_products(match: Match) -> Tensor | None:
    """Two products that are multiplied together become the two streams of one, so neither is ever stored."""
    products = [match["gate"], match["up"]]
    result = match.result
    if products[0] is products[1] or any(x.shape != result.shape for x in products):
        return None
    constants = [match["gate_weights"], match["up_weights"]]
    parts = [packable(weights) for weights in constants]
    is_shared = any(len(match.readers(weights)) > 1 for weights in constants)
    both = joined([part and padded_to(part, PANEL) for part in parts])
    inside = [*products, *match["after_gate"], *match["after_up"], result]
    operands = list(dict.fromkeys(x for node in inside[2:] for x in call_of(node).inputs if x not in inside))
    if both is None or is_shared or not all(map(is_constant, operands)) or result.dtype is not DType.FLOAT32:
        return None
    gate = record(result, [*products, *operands])
    return multiply_packed(match["x"], packed_for(both, match.target), result.shape[-1], match.target, gate, operands)


_USE = OneOf(_product("product"), Op("take", Const("product_weights"), axis=0))


@rewrite("pack_block_weights", _USE, phase="laid_out", target="cpu")
def pack_block_weights(match: Match) -> dict[Tensor, Tensor] | None:
    """One match replaces every product and lookup of the weights, so a tied embedding table is packed once."""
    constant = match["product_weights"]
    weights = packable(constant)
    if weights is None:
        return None
    packed = packed_for(weights, match.target)
    replacements = {}
    for reader in filter(None, match.readers(constant)):
        call = call_of(reader)
        if call.op == "take" and call.attrs["axis"] == 0:
            replacements[reader] = _look_up(reader, packed)
        elif call.op == "dense" and reader.dtype is DType.FLOAT32 and made_by(call.inputs[0], "round_to_int8"):
            x = call_of(call.inputs[0]).inputs[0]
            replacements[reader] = multiply_packed(x, packed, reader.shape[-1], match.target)
    return replacements


def packable(constant: Tensor) -> BlockWeights | None:
    """A constant's codes and tables, if it is quantised in blocks that the panels can hold."""
    weights = block_weights(constant)
    return weights if weights is not None and can_pack(weights) else None


def packed_for(weights: BlockWeights, target: Target) -> Panels:
    """Pack weights for the target's best micro-kernel."""
    kernels = block_kernels_for(target, 8 if weights.codebook else weights.stored.bits, STEP // 2)
    best = next(iter(kernels.values()))
    return pack(weights, next(iter(best.weights)))


def multiply_packed(
    x: Tensor,
    packed: Panels,
    columns: Size,
    target: Target,
    gate: Sequence[Operation] = (),
    operands: Sequence[Tensor] = (),
    *,
    depth_axes: int = 1,
) -> Tensor:
    """A `block_dense` whose rows suit all of the target's micro-kernels."""
    layout = packed.layout
    row_multiple = max(kernel.rows for kernel in block_kernels_for(target, layout.value_bits, layout.group).values())
    sizes = {"columns": as_index(columns).const, "row_multiple": row_multiple, "depth_axes": depth_axes}
    return block_dense(x, packed.tensors, operands, layout=layout, gate=gate, **sizes)


def _look_up(lookup: Tensor, packed: Panels) -> Tensor:
    call = call_of(lookup)
    table, indices = call.inputs
    count = as_index(table.shape[0]).const
    words = block_rows(indices, packed.tensors, layout=packed.layout, rows=count, message=call.attrs["message"])
    rows = ops.reshape(words, [*indices.shape, packed.layout.steps * STEP])
    return rows if rows.shape == lookup.shape else ops.slice(rows, [0], [packed.layout.depth], axis=[-1])
