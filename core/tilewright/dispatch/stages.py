"""The record by which a template's `compute` hands its stages to its `schedule`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tilewright.errors import Error
from tilewright.ir.tensor import Tensor, stages


class NoSuchStage(Error, AttributeError):
    """A schedule asked for a stage that its template's `compute` did not return."""


class Stages:
    """The tensor that a template computes, and the stages before it, each under a name that the template chooses.

    `compute` returns `Stages(result, packed=packed, sums=sums)`. `schedule` then finds the record in `work.stages`,
    and passes `work.stages.sums` to any primitive that takes a block. A stage that this workload does not need may be
    None, and a part that has stages of its own may be another record. A name that was never given is an error.
    """

    def __init__(self, result: Tensor, /, **named: Tensor | Stages | None) -> None:
        if not isinstance(result, Tensor):
            raise Error(f"the result of tw.Stages must be a tensor, got {type(result).__name__}")
        for name, stage in named.items():
            if name == "result" or hasattr(Stages, name):
                raise Error(f"a stage cannot be named '{name}', which tw.Stages uses itself")
            if not isinstance(stage, Tensor | Stages | None):
                raise Error(f"stage '{name}' must be a tensor, a tw.Stages or None, got {type(stage).__name__}")
        self.result = result
        self._named = named

    @staticmethod
    def between(inputs: Iterable[Tensor], result: Tensor) -> Stages:
        """The record of every stage between `inputs` and `result`, each under the last word of its own name.

        A stage that was made with `name="distance.norms"` becomes `norms`. Stages that would share a name are left out.
        """
        tensors = [stage.tensors[0] for stage in stages([result], inputs) if len(stage.tensors) == 1]
        names = [tensor.name.rpartition(".")[2] for tensor in tensors]
        counts = Counter(["result", *vars(Stages), *names])
        return Stages(result, **{name: x for name, x in zip(names, tensors, strict=True) if counts[name] == 1})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._named:
            known = ", ".join(["result", *self._named])
            raise NoSuchStage(f"its compute returned no stage named '{name}'; the stages are {known}")
        return self._named[name]

    def extended(self, result: Tensor | None = None, /, **named: Tensor | Stages | None) -> Stages:
        """The same record with more stages, and with another result if one is given."""
        return Stages(self.result if result is None else result, **{**self._named, **named})
