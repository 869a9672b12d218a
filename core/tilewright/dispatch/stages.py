"""The record by which a template's `compute` hands its stages to its `schedule`."""

from tilewright.errors import Error
from tilewright.ir.tensor import Tensor


class Stages:
    """The tensor that a template computes, and the stages before it, each under a name that the template chooses.

    `compute` returns `Stages(result, packed=packed, sums=sums)`. `schedule` then finds the record in `work.stages`,
    and passes `work.stages.sums` to any primitive that takes a block. A stage that this workload does not need may be
    None. A name that was never given is an error.
    """

    def __init__(self, result: Tensor, /, **stages: Tensor | None) -> None:
        for name, stage in {"result": result, **stages}.items():
            if not isinstance(stage, Tensor) and (stage is not None or name == "result"):
                raise Error(f"stage '{name}' must be a tensor, got {type(stage).__name__}")
        self.result = result
        self._stages = stages

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._stages:
            known = ", ".join(["result", *self._stages])
            raise Error(f"the template's compute returned no stage named '{name}'; its stages are {known}")
        return self._stages[name]  # type: ignore[return-value]

    def extended(self, result: Tensor | None = None, /, **stages: Tensor | None) -> "Stages":
        """The same record with more stages, and with another result if one is given."""
        return Stages(self.result if result is None else result, **{**self._stages, **stages})
