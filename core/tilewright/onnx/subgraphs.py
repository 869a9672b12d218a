"""What the converters of branches and loops share."""

import contextlib
from collections.abc import Iterator

from tilewright import ops
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.graph.control import Malformed
from tilewright.ir.dtype import DType
from tilewright.ir.index import as_index, volume
from tilewright.ir.tensor import Tensor, stages
from tilewright.onnx.node import Node
from tilewright.runtime.undecided import MOST_VALUES, Undecided


@contextlib.contextmanager
def apart(node: Node) -> Iterator[None]:
    """For a subgraph that may not run, so that nothing else comes to depend on the sizes that it reads from data."""
    shared = node.scope.shared
    shared.controls += 1
    counted = dict(shared.counted)
    try:
        yield
    finally:
        shared.counted = counted


def one_value(x: Tensor, what: str, dtype: DType) -> Tensor:
    if (isinstance(count := volume(x.shape), int) and count != 1) or x.dtype is not dtype:
        raise Malformed(f"its {what} must be one {dtype}, not {x}")
    return x if isinstance(count, int) else ops.reshape(x, [])


def known_value(x: Tensor) -> int | None:
    """The one value of a tensor, or None if only a run can tell."""
    with contextlib.suppress(DependsOnData):
        if isinstance(value := sizes_in(x)[0], int):
            return value
    return None


def specialise_on(node: Node, tensor: Tensor, what: str) -> None:
    """Ask to compile for the values of the small inputs that decide it. Floats would change at every run."""
    leaves = {x for x in (tensor, *(x for stage in stages([tensor]) for x in stage.inputs)) if x.source is None}
    names = [name for name, x in node.scope.shared.inputs.items() if x in leaves]
    is_short = all(as_index(volume(x.shape)).hi <= MOST_VALUES and not x.dtype.is_float for x in leaves)
    if names and len(names) == len(leaves) and is_short:
        raise Undecided(
            f"the values of input '{names[0]}' decide its {what}, and so a rank or a shape; only tw.compile can take "
            f"the model, at its first run; make that input a constant of the model",
            names,
        )
