"""What a plugin supplies for a target: its description, and either a code generator or an interpreter."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.ir.kernel import FlatKernel
from tilewright.ir.tensor import Tensor
from tilewright.runtime.model import Executable
from tilewright.runtime.plan import Plan
from tilewright.target import Target


class Codegen(Protocol):
    loader: str
    """ "module:callable", which takes an `Artifact` and a device and returns an `Executable`. A cache hit imports
    this module and nothing else of the plugin."""

    def compile(self, kernels: Iterable[FlatKernel], count: int, target: Target) -> list[bytes]:
        """Code for each of `count` kernels. They are lowered as they are drawn, so the work can overlap."""
        ...

    def link(self, plan: Plan, kernels: dict[str, bytes], target: Target) -> dict[str, bytes]:
        """All the code that the loader needs, by name."""
        ...


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    summary: str
    describe: Callable[[str, int], Target]
    """Takes the option after the colon in the target's name ("" if none), and the number of threads."""
    codegen: Codegen | None = None
    interpreter: Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Executable] | None = None
    """In place of a code generator: given inputs, counts and outputs, it runs their computes just as they are."""
