"""The `reference` target: computes evaluated as they are written, with NumPy. No pass or schedule touches them."""

from collections.abc import Sequence

import numpy as np

from tilewright.dispatch.backend import Backend
from tilewright.dispatch.plugins import hookimpl
from tilewright.dispatch.registry import Registry
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.ir.tensor import Array, Tensor
from tilewright.runtime.model import Executable, Outputs
from tilewright.runtime.options import Options
from tilewright.runtime.sizes import Sizes
from tilewright.target import Target

TILEWRIGHT_INTERFACE = 1


class _Interpreter(Executable):
    def __init__(self, inputs: Sequence[Tensor], counts: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self._counts = counts
        self._outputs = outputs

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        given = dict(zip(self._inputs, inputs, strict=True))
        for count in self._counts:
            sizes = sizes.counted(int(evaluate([count], given, sizes.values)[0]))
        for output, value in zip(outputs(sizes), evaluate(self._outputs, given, sizes.values), strict=True):
            assert output is not None
            np.copyto(output, value)


def _describe(options: Options) -> Target:
    if options.variant:
        raise Error(f"target 'reference' takes no option, got '{options.variant}'")
    if options.device is not None:
        raise Error(f"target 'reference' has no devices; leave out device={options.device!r}")
    if options.precision != "float32":
        raise Error("target 'reference' keeps the model's own dtypes; leave out precision=")
    return Target(name="reference", keys=("reference",), threads=options.threads)


@hookimpl
def tilewright_register(registry: Registry) -> None:
    summary = "NumPy evaluation of the computes: slow, and the oracle for every other target"
    registry.add_backend(Backend(name="reference", summary=summary, describe=_describe, interpreter=_Interpreter))
