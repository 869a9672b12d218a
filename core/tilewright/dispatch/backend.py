"""What a plugin supplies for a target: its description, and either a code generator or an interpreter."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tilewright.errors import Error
from tilewright.ir.kernel import FlatKernel
from tilewright.ir.tensor import Tensor
from tilewright.runtime.model import Executable
from tilewright.runtime.options import Options
from tilewright.runtime.plan import Plan
from tilewright.target import Target


class Codegen(Protocol):
    """One whose exports are native code also has `package(artifact, name, target)`, which gives their files by name.

    For `tilewright inspect`, it may have `assembly(kernel, target)`; and `source(kernel, target)`, if what `compile`
    gives is not text.
    """

    loader: str
    """ "module:callable", which takes an `Artifact` and a device and returns an `Executable`. A cache hit imports
    this module and nothing else of the plugin."""

    def compile(self, kernels: Iterable[FlatKernel], count: int, target: Target) -> list[bytes]:
        """Code for each kernel, of about `count`. They are lowered as they are drawn, so the work can overlap."""
        ...

    def link(self, plan: Plan, kernels: dict[str, bytes], target: Target) -> dict[str, bytes]:
        """All the code that the loader needs, by name."""
        ...


class Finding(NamedTuple):
    """A line of `tilewright doctor`: a device, an emulator or a tool, and what is known of it."""

    subject: str
    detail: str
    remedy: str | None = None
    """If it is missing: how to get it."""

    @staticmethod
    def of(subject: str, look: Callable[[], str]) -> "Finding":
        """With the detail that `look` gives; or, if that raises a `tw.Error` of the form "cause; remedy", missing."""
        try:
            return Finding(subject, look())
        except Error as problem:
            cause, _, remedy = str(problem).rpartition("; ")
            return Finding(subject, cause or "it cannot be used", remedy)


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    summary: str
    describe: Callable[[Options], Target]
    """Says what the machine is like, or raises a `tw.Error` for options that it cannot serve."""
    keys: tuple[str, ...] = ()
    """Its targets' keys, if they cannot be described without a device."""
    claims_host: Callable[[], bool] = lambda: False
    """Whether plain `cpu` should mean this backend on this machine."""
    diagnose: Callable[[], Iterable[Finding]] = lambda: ()
    codegen: Codegen | None = None
    interpreter: Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Executable] | None = None
    """In place of a code generator: given inputs, counts and outputs, it runs their computes just as they are."""
