"""The `reference` target: computes evaluated as they are written, with NumPy. No pass or schedule touches them."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.dispatch.backend import Backend
from tilewright.dispatch.plugins import hookimpl
from tilewright.dispatch.registry import Registry
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.ir.index import Dim
from tilewright.ir.tensor import Array, Tensor
from tilewright.runtime.model import Runner
from tilewright.target import Target


class Interpreter:
    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._inputs, self._outputs = inputs, outputs

    def bind(self, sizes: Mapping[Dim, int]) -> Runner:
        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            values = evaluate(self._outputs, dict(zip(self._inputs, inputs, strict=True)), sizes)
            for output, value in zip(outputs, values, strict=True):
                np.copyto(output, value)

        return run


def describe(option: str, threads: int) -> Target:
    if option:
        raise Error(f"target 'reference' takes no option, got '{option}'")
    return Target(name="reference", keys=("reference",), threads=threads)


@hookimpl
def tilewright_register(registry: Registry) -> None:
    summary = "NumPy evaluation of the computes: slow, and the oracle for every other target"
    registry.add_backend(Backend(name="reference", summary=summary, describe=describe, interpreter=Interpreter))
