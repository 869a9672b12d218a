"""What the converters of branches and loops share."""

import contextlib
from collections.abc import Iterator

from tilewright import ops
from tilewright.evaluate.symbolic import DependsOnData, sizes_in
from tilewright.graph.control import Malformed
from tilewright.ir.dtype import DType
from tilewright.ir.index import volume
from tilewright.ir.tensor import Tensor
from tilewright.onnx.node import Node


@contextlib.contextmanager
def apart(node: Node) -> Iterator[None]:
    """For a subgraph that may not run, so that nothing else comes to depend on the sizes that it reads from data."""
    shared = node.scope.shared
    shared.controls += 1
    counted = dict(shared.counted)
    always_computed = shared.always_computed
    if always_computed is None:
        shared.always_computed = {*shared.is_fixed, *shared.inputs.values()}
    try:
        yield
    finally:
        shared.counted = counted
        shared.always_computed = always_computed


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
