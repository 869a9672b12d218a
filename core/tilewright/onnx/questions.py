"""Gets the few values that must be known while compiling, when they are not constants.

A tensor's rank and an operator's axes are fixed in the compiled code. Where a model works them out from its inputs, it
is compiled at a run, and the importer asks that run. `compiler/specialising.py` keeps the questions and puts them to
each later run, which gets the code that was compiled for its answers.
"""

from tilewright.errors import Error
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.graph.divide import divide
from tilewright.graph.graph import infos_of
from tilewright.ir.expr import Expr
from tilewright.ir.index import Size, as_index, given_dims
from tilewright.ir.tensor import Array, Tensor
from tilewright.onnx.shared import Shared
from tilewright.runtime.undecided import Undecided


def decide(shared: Shared, tensor: Tensor, what: str) -> list[int]:
    """Return the values of a small tensor of integers or booleans, in row-major order. `what` is for messages."""
    try:
        sizes = sizes_in(tensor)
    except DependsOnData:
        sizes = None
    if sizes is not None and not any(as_index(size).terms for size in sizes):
        return [as_index(size).const for size in sizes]
    if sizes is None or not all(follows_from_input_shapes(shared, size) for size in sizes):
        return [int(value) for value in decide_values(shared, tensor, what).flat]
    if shared.options.run is None:
        raise Undecided(
            f"{what} must be known to compile it, but depends on the sizes of the inputs, so only tw.compile can take "
            f"the model, at its first run; fix those sizes with shapes= (or --shape)"
        )
    return shared.options.run.sizes(infos_of(shared.inputs), sizes)


def decide_values(shared: Shared, tensor: Tensor, what: str) -> Array:
    """Return the values of a small tensor of any type, by running the part of the model that leads to it."""
    if shared.always_computed is not None and tensor not in shared.always_computed:
        # The branch or the loop around this node catches the error, and asks which way the run goes.
        raise Error(f"{what} must be known to compile it, but is worked out inside a branch or a loop")
    if shared.options.run is None:
        raise Undecided(
            f"{what} must be known to compile it, but is not a constant, so only tw.compile can take the model, at "
            f"its first run; make that value a constant of the model"
        )
    if tensor not in shared.decided:
        graph = divide({**shared.inputs, **shared.draws.inputs}, {"answer": tensor})
        shared.decided[tensor] = shared.options.run.values(graph)
    return shared.decided[tensor]


def assume(shared: Shared, condition: Expr) -> bool:
    """Return whether the graph may take for granted a condition on sizes, which nearly every run meets.

    It may if a run can test it at its start. A run for which it is false gets another compile, which assumes nothing.
    """
    if shared.options.exact_shapes or not given_dims(condition.uses) <= shared.input_dims:
        return False
    shared.assumed[condition] = None
    return True


def follows_from_input_shapes(shared: Shared, size: Size) -> bool:
    """Whether a size is known as soon as a run starts."""
    return given_dims(as_index(size).uses) <= shared.input_dims
