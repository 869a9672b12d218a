"""Computes evaluated with NumPy, for the `reference` target, constant folding and weight packing."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.errors import Error
from tilewright.evaluate.scan import evaluate_scan
from tilewright.evaluate.stage import evaluate_stage
from tilewright.ir.index import Dim
from tilewright.ir.rewrite import SizeRewriter
from tilewright.ir.scan import Scan, require_no_step
from tilewright.ir.tensor import Array, Constant, Tensor, stages

__all__ = ["evaluate"]


def evaluate(
    tensors: Sequence[Tensor], given: Mapping[Tensor, Array] = {}, sizes: Mapping[Dim, int] = {}
) -> list[Array]:
    """Compute the values of `tensors`, from arrays for the `given` tensors and values for the symbolic sizes.

    The results may be read-only views of the given arrays or of constants.
    """
    values = dict(given)
    with_sizes = SizeRewriter(sizes)
    order = stages(tensors, given)
    readers = Counter([*tensors, *(tensor for stage in order for tensor in stage.inputs)])

    def value_of(tensor: Tensor) -> Array:
        if tensor not in values:
            if not isinstance(tensor.source, Constant):
                raise Error(f"no value was given for the input {tensor}")
            values[tensor] = tensor.source.read()
        return values[tensor]

    with np.errstate(all="ignore"):
        for stage in order:
            arrays = {tensor: value_of(tensor) for tensor in stage.inputs}
            if isinstance(stage, Scan):
                results = evaluate_scan(stage, arrays, with_sizes)
            else:
                require_no_step(stage)
                results = evaluate_stage(stage, arrays, with_sizes)
            del arrays
            values.update(zip(stage.tensors, results, strict=True))
            for tensor in stage.inputs:
                readers[tensor] -= 1
                if not readers[tensor]:
                    del values[tensor]
    return [value_of(tensor) for tensor in tensors]
