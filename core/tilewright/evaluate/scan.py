"""Evaluates a scan, one step at a time on whole arrays."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilewright.errors import Error
from tilewright.evaluate.stage import evaluate_stage
from tilewright.ir.index import as_index
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.scan import Scan
from tilewright.ir.tensor import Array, Tensor
from tilewright.target import host


def evaluate_scan(scan: Scan, arrays: Mapping[Tensor, Array], sizes: Rewriter) -> list[Array]:
    """The results of a scan, given the arrays of its inputs and the values of the symbolic sizes."""
    values = {**arrays, **{carried: arrays[start] for carried, start in zip(scan.carried, scan.starts, strict=True)}}
    stacks = [_empty(stack, sizes) for stack in scan.tensors[len(scan.carried) :]]
    for step in range(sizes.index(scan.step.extent).const):
        at_step = Rewriter({scan.step: as_index(step)})
        for stage in scan.body:
            this_step = replace(stage, values=tuple(map(at_step.expr, stage.values)))
            values.update(zip(stage.tensors, evaluate_stage(this_step, values, sizes), strict=True))
        for stack, row in zip(stacks, scan.rows, strict=True):
            stack[step] = values[row]
        values.update({carried: values[new] for carried, new in zip(scan.carried, scan.nexts, strict=True)})
    return [*(values[carried] for carried in scan.carried), *stacks]


def _empty(tensor: Tensor, sizes: Rewriter) -> Array:
    shape = [max(sizes.index(as_index(size)).const, 0) for size in tensor.shape]
    if (size := int(np.prod(shape, dtype=object)) * tensor.dtype.bytes) > host.memory_bytes():
        raise Error(host.too_large(size, f"'{tensor.name}' of shape {shape}"))
    return np.empty(shape, tensor.dtype.numpy)
