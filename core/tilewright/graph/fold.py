"""Folds operators on constants."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from tilewright.evaluate import evaluate
from tilewright.graph.graph import Graph, call_of, is_constant, reapply, stages_of
from tilewright.ir.index import volume
from tilewright.ir.tensor import Array, Constant, Tensor


def fold_constants(graph: Graph, keep: Collection[str] = ()) -> Graph:
    """Nothing is evaluated yet: a folded tensor is worked out when it is packed, so only one is in memory at a time."""
    recipes: dict[Tensor, Tensor] = {}

    def fold(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if call_of(node).op in keep or not all(map(is_constant, inputs)):
            return None
        if not all(stage.is_foldable for stage in stages_of(node)):
            return None
        recipe = reapply(node, [recipes.get(source, source) for source in inputs])
        recipes[result := folded(recipe)] = recipe
        return result

    return graph.rewritten(fold)


@dataclass(eq=False)
class _Folded(Constant):
    """A constant that is worked out from `recipe` each time that it is read."""

    recipe: Tensor


def recipe_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that a folded constant stands for. Storage follows it to find weights that came narrow."""
    source = tensor.source if tensor.is_constant else None  # Asking a node for its source would build its computes.
    return source.recipe if isinstance(source, _Folded) else None


def folded(recipe: Tensor) -> Tensor:
    """A constant with the value of a tensor that depends on constants alone."""
    return Tensor(recipe.name, recipe.shape, recipe.dtype, _Folded(functools.partial(value_of, recipe), recipe))


def value_of(tensor: Tensor) -> Array:
    return evaluate([tensor])[0]


def number_in(tensor: Tensor) -> float | None:
    """The value of a constant that has one element."""
    return value_of(tensor).item() if is_constant(tensor) and volume(tensor.shape) == 1 else None
