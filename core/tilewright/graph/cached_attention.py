"""Finds attention over a cache, however a model spells it, and makes it one `span_attention`.

    softmax(edits(q @ moves(keys))) @ moves(values)    ->    span_attention(q, keys, values, spans_of_bias(bias), bias)

The moves may repeat each head for a group of queries, and may scale or widen. They are judged by the elements that they
read, so they need no patterns. The edits may be scales, a softcap, and then any biases and masks, which become one
bias. The keys that it masks out at either end of a row are then never read.
"""

import itertools
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright import ops
from tilewright.graph.fold import value_of
from tilewright.graph.graph import Graph, call_of, is_constant, is_node, made_by, stages_of
from tilewright.graph.matching import operands_of
from tilewright.ir.dtype import DType
from tilewright.ir.index import ZERO, Index, Var, as_index, volume
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Tensor, constant, postorder
from tilewright.ops.elementwise import converted
from tilewright.ops.grouped_attention import negligible_bias, span_attention, spans_of_bias, spans_of_last_tokens

_Readers = Mapping[Tensor, Sequence[Tensor | None]]
_MOST_STEPS = 24


class _CacheRead(NamedTuple):
    """An operand that is a cache with its heads repeated, times a factor."""

    cache: Tensor
    factor: float


@dataclass(frozen=True)
class _Edits:
    """What the steps so far have made of a product: `softcap * tanh(scale * product / softcap) + bias`."""

    scale: float = 1.0
    softcap: float = 0.0
    bias: Tensor | None = None


def gather_cached_attention(graph: Graph, caches: Container[Tensor]) -> Graph:
    """Replace each attention whose keys and values are among `caches`."""
    readers = graph.readers()
    replacements = {}
    for node in graph.nodes:
        if made_by(node, "batch_matmul") and (gathered := _gathered(node, caches, readers)):
            replacements[node] = gathered
    return _with_numbers_shared(graph.substituted(replacements)) if replacements else graph


def _gathered(result: Tensor, caches: Container[Tensor], readers: _Readers) -> Tensor | None:
    values = _cache_read(result, caches, is_keys=False)
    softmax, masks = _softmax_behind(call_of(result).inputs[0], readers)
    if values is None or values.factor != 1 or softmax is None:
        return None
    if not (path := _steps_to(call_of(softmax).inputs[0], readers)):
        return None
    products = path[0]
    keys = _cache_read(products, caches, is_keys=True)
    if keys is None or keys.cache.shape[:3] != values.cache.shape[:3]:
        return None
    edits: _Edits | None = _Edits(keys.factor)
    for before, step in itertools.pairwise(path):
        edits = edits and _edited(edits, before, step)
    q = call_of(products).inputs[0]
    if edits is None or q.shape[:3] != result.shape[:3] or result.dtype.widened is not DType.FLOAT32:
        return None
    if any(mask is not edits.bias for mask in masks):
        return None

    if edits.bias is None:
        bias = None
        spans = spans_of_last_tokens(q.shape[2], keys.cache.shape[2], causal=False, window=None)
    else:
        bias = ops.reshape(edits.bias, [1] * (4 - edits.bias.ndim) + [*edits.bias.shape])
        bias = ops.broadcast_to(bias, [*bias.shape[:3], keys.cache.shape[2]])
        spans = spans_of_bias(bias, q.shape[2])
    by_token = ops.transpose(q, [0, 2, 1, 3])
    blended = span_attention(by_token, keys.cache, values.cache, spans, bias, scale=edits.scale, softcap=edits.softcap)
    call_of(blended).label = call_of(softmax).label
    return converted(ops.transpose(blended, [0, 2, 1, 3]), result.dtype)


def _cache_read(product: Tensor, caches: Container[Tensor], *, is_keys: bool) -> _CacheRead | None:
    """The cache that is the right operand of a product of (batch, heads) matrices, if one is."""
    call = call_of(product)
    x = call.inputs[1]
    if len(call.inputs) != 2 or x.ndim != 4 or call.attrs["transpose_a"] or x.shape[:2] != product.shape[:2]:
        return None
    at = entry, head, *matrix = [ZERO if size == 1 else Var("at", size).index for size in x.shape]
    position, feature = matrix if call.attrs["transpose_b"] == is_keys else matrix[::-1]
    heads = x.shape[1]
    factor = 1.0
    for _ in range(_MOST_STEPS):
        if x in caches or not is_node(x):
            break
        if (scaling := _scaling(x)) is not None:
            x = scaling[0]
            factor *= scaling[1]
        elif (moved := _moved_from(x, at)) is not None:
            x, at = moved
        else:
            return None
    if x not in caches or x.ndim != 4 or not isinstance(heads, int) or not isinstance(x.shape[1], int):
        return None
    if not x.shape[1] or heads % x.shape[1] or not heads:
        return None
    wanted = [entry, head // (heads // x.shape[1]), position, feature]
    is_whole = volume(call.inputs[1].shape) == volume(x.shape) * (heads // x.shape[1])
    return _CacheRead(x, factor) if is_whole and all(a is b for a, b in zip(at, wanted, strict=True)) else None


def _moved_from(node: Tensor, at: Sequence[Index]) -> tuple[Tensor, list[Index]] | None:
    """The tensor and the position from which an element is copied, if the node only moves elements."""
    stage, *others = stages_of(node)
    call = call_of(node)
    if others or stage.reducer or len(call.inputs) != 1 or stage.overwrites or stage.values[0].op != "load":
        return None
    rewriter = Rewriter(dict(zip(stage.axes, at, strict=True)))
    return call.inputs[0], [rewriter.index(index) for index in stage.values[0].args[1:]]


def _scaling(node: Tensor) -> tuple[Tensor, float] | None:
    """The tensor of which a node is a multiple, and the factor. A cast between floats has the factor 1."""
    call = made_by(node, "multiply", "divide", "cast", "copy")
    if call is None or not node.dtype.is_float:
        return None
    operands = operands_of(call)
    if call.op in ("cast", "copy"):
        return (call.inputs[0], 1.0) if call.inputs[0].dtype.is_float else None
    for x, other in [operands] if call.op == "divide" else [operands, operands[::-1]]:
        if isinstance(x, Tensor) and x.shape == node.shape and (number := _number(other)):
            return x, 1 / number if call.op == "divide" else number
    return None


def _number(operand: object) -> float | None:
    """The value of an operand that is one number, and that is known while compiling."""
    if not isinstance(operand, Tensor):
        return operand if isinstance(operand, int | float) else None
    if volume(operand.shape) != 1:
        return None
    sources = postorder([operand], lambda x: call_of(x).inputs if is_node(x) else ())
    is_known = all(all(stage.is_foldable for stage in stages_of(x)) if is_node(x) else is_constant(x) for x in sources)
    return float(value_of(operand).item()) if is_known else None


def _unchanged(node: Tensor) -> Tensor | None:
    """The tensor whose values a node has, as a cast between floats or a reshape to the same shape does."""
    if (scaling := _scaling(node)) is not None and scaling[1] == 1:
        return scaling[0]
    call = made_by(node, "reshape", "broadcast_to")
    return call.inputs[0] if call and call.inputs[0].shape == node.shape else None


def _softmax_behind(weights: Tensor, readers: _Readers) -> tuple[Tensor | None, list[Tensor]]:
    """The softmax over the keys that gives these weights alone, and any masks whose empty rows they have as zeros.

    They may also have zeros in place of its NaNs.
    """
    x = weights
    own_readers = 1
    masks: list[Tensor] = []
    while len(readers[x]) == own_readers and is_node(x):
        call = call_of(x)
        own_readers = 1
        if call.op == "softmax":
            return x if x.ndim == 4 and call.attrs["axis"] in (-1, 3) else None, masks
        if (source := _unchanged(x)) is not None:
            x = source
        elif (source := _without_nans(x)) is not None:
            x = source
            own_readers = 2
        elif (found := _without_empty_rows(x)) is not None:
            x, mask = found
            masks.append(mask)
        else:
            break
    return None, masks


def _without_nans(node: Tensor) -> Tensor | None:
    """The `x` of `where(x != x, 0, x)`."""
    if (call := made_by(node, "where")) is None:
        return None
    condition, fill, x = operands_of(call)
    test = made_by(condition, "not_equal") if isinstance(condition, Tensor) else None
    return x if isinstance(x, Tensor) and test and test.inputs == (x, x) and _number(fill) == 0 else None


def _without_empty_rows(node: Tensor) -> tuple[Tensor, Tensor] | None:
    """The `x` and the `mask` of `where(max(mask, -1) == -inf, 0, x)`, as ONNX's `Attention` has it."""
    if (call := made_by(node, "where")) is None:
        return None
    condition, fill, x = operands_of(call)
    test = made_by(condition, "equal") if isinstance(condition, Tensor) else None
    top = test and made_by(test.inputs[0], "max")
    if not test or not top or not isinstance(x, Tensor) or x.shape != node.shape:
        return None
    (mask,) = top.inputs
    is_by_row = test.inputs[0].shape == (*mask.shape[:-1], 1)
    return (x, mask) if is_by_row and _number(operands_of(test)[1]) == -math.inf and _number(fill) == 0 else None


def _steps_to(scores: Tensor, readers: _Readers, most: int = _MOST_STEPS) -> list[Tensor]:
    """A product, and then each step from it to these scores. Nothing else may read any of them.

    A mask may give the axis of the keys another name. A run in which that is another size fails in either form.
    """
    if not most or not is_node(scores) or len(readers[scores]) != 1:
        return []
    call = call_of(scores)
    if call.op == "batch_matmul":
        return [scores]
    if call.elementwise or _unchanged(scores):
        for x in call.inputs:
            is_candidate = x.ndim == 4 and x.shape[:3] == scores.shape[:3] and call.inputs.count(x) == 1
            if is_candidate and (steps := _steps_to(x, readers, most - 1)):
                return [*steps, scores]
    return []


def _edited(edits: _Edits, before: Tensor, step: Tensor) -> _Edits | None:
    """The edits with one more step, or None if they cannot say it."""
    call = call_of(step)
    if _unchanged(step) is before:
        return edits
    if (scaling := _scaling(step)) is not None:
        factor = scaling[1]
        is_allowed = edits.bias is None and scaling[0] is before and factor > 0
        return _Edits(edits.scale * factor, edits.softcap * factor) if is_allowed else None
    if call.op == "tanh":
        return _Edits(edits.scale, 1.0) if edits.bias is None and not edits.softcap else None
    if call.op == "add" and len(call.inputs) == 2:
        (added,) = (x for x in call.inputs if x is not before)
        return replace(edits, bias=added if edits.bias is None else ops.add(converted(edits.bias, added.dtype), added))
    if call.op in ("where", "mask_outside_span"):
        # So low a fill swallows any score that is added to it, so the mask may as well apply to the bias.
        fills = [call.attrs["fill"]] if "fill" in call.attrs else [x for x in operands_of(call)[1:] if x is not before]
        fill = _number(fills[0])
        if fill is not None and fill <= negligible_bias(step.dtype):
            bias = constant(0, step.dtype) if edits.bias is None else converted(edits.bias, step.dtype)
            return replace(edits, bias=call.apply([bias if x is before else x for x in call.inputs]))
    return None


def _with_numbers_shared(graph: Graph) -> Graph:
    """Exporters give each layer its own copy of a number. With one copy, the layers share their bias and its spans."""
    biases = [call.inputs[0] for node in graph.nodes if (call := made_by(node, "spans_of_bias"))]
    first: dict[Hashable, Tensor] = {}
    replacements = {}
    for x in postorder(biases, lambda x: call_of(x).inputs if is_node(x) else ()):
        if is_constant(x) and as_index(volume(x.shape)).hi <= 4:
            shared = first.setdefault((x.dtype, x.shape, value_of(x).tobytes()), x)
            if shared is not x:
                replacements[x] = shared
    return graph.substituted(replacements)
