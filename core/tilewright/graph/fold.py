"""Folds what is known while compiling: operators on constants, and batch norm into the weights before it."""

import functools
from collections.abc import Collection

from tilewright import ops
from tilewright.evaluate import evaluate
from tilewright.graph.graph import Graph, call_of, is_constant, is_node, reapply, stages_of
from tilewright.ir.tensor import Array, Constant, Tensor
from tilewright.ops.normalisation import batch_norm_terms


def fold_constants(graph: Graph, keep: Collection[str] = ()) -> Graph:
    """Nothing is evaluated yet: a folded tensor is worked out when it is packed, so only one is in memory at a time."""
    recipes: dict[Tensor, Tensor] = {}

    def fold(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if (
            call_of(node).op in keep
            or not all(map(is_constant, inputs))
            or any(stage.dims for stage in stages_of(node))
        ):
            return None
        recipe = reapply(node, [recipes.get(source, source) for source in inputs])
        recipes[result := folded(recipe)] = recipe
        return result

    return graph.rewritten(fold)


def folded(recipe: Tensor) -> Tensor:
    """A constant with the value of a tensor that depends on constants alone."""
    return Tensor(recipe.name, recipe.shape, recipe.dtype, Constant(functools.partial(_value, recipe)))


def _value(tensor: Tensor) -> Array:
    return evaluate([tensor])[0]


def fold_batch_norm(graph: Graph) -> Graph:
    """`batch_norm(conv(x, w) + b)` becomes `conv(x, w * factor) + shift`. Any other becomes a multiply and an add."""
    readers = graph.readers()

    def is_private(tensor: Tensor) -> bool:
        return is_node(tensor) and len(readers[tensor]) == 1

    def fold(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        call = call_of(node)
        if call.op != "batch_norm":
            return None
        factor, shift = batch_norm_terms(*inputs, **call.attrs)
        old, product, bias = call.inputs[0], inputs[0], None
        if is_private(old) and call_of(old).op == "add" and is_constant(call_of(product).inputs[-1]):
            old, product, bias = call_of(old).inputs[0], call_of(product).inputs[0], call_of(product).inputs[-1]
        if is_private(old) and product.shape == node.shape and all(map(is_constant, inputs[1:])):
            scaled = _scale_filters(product, factor)
            if scaled is not None:
                return ops.add(scaled, shift if bias is None else ops.add(ops.multiply(bias, factor), shift))
        return ops.add(ops.multiply(inputs[0], factor), shift)

    return graph.rewritten(fold)


def _scale_filters(product: Tensor, factor: Tensor) -> Tensor | None:
    """A convolution with `factor` folded into its weights, if they are constant and it runs along the channels."""
    call = call_of(product)
    if "weight_layout" not in call.attrs or not is_constant(call.inputs[1]) or call.inputs[1].dtype is not factor.dtype:
        return None
    if call.attrs["out_layout"][-factor.ndim] != "C":
        return None
    per_filter = ops.reshape(
        factor, [factor.shape[0] if letter == "O" else 1 for letter in call.attrs["weight_layout"]]
    )
    return call.apply([call.inputs[0], ops.multiply(call.inputs[1], per_filter)])
