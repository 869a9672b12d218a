"""What a plugin supplies for a target: its description, and either a code generator or an interpreter."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.errors import Error
from tilewright.ir.kernel import FlatKernel
from tilewright.ir.tensor import Tensor
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.defaults import with_defaults
from tilewright.runtime.model import Executable
from tilewright.runtime.options import Options
from tilewright.runtime.plan import Plan
from tilewright.target import Target


class Codegen:
    """Turns flat kernels and a Plan into code. A subclass sets `loader`, and defines `compile` and `link`."""

    loader: str
    """ "module:callable", which takes an `Artifact` and a device and returns an `Executable`. A cache hit imports
    this module and nothing else of the plugin."""

    def compile(self, kernels: Iterable[FlatKernel], count: int, target: Target) -> list[bytes]:
        """Return code for each kernel, of about `count`. They are lowered as they are drawn, so work can overlap."""
        raise Error(f"the code generator of target '{target}' has no method 'compile'; its plugin must define one")

    def link(self, plan: Plan, kernels: dict[str, bytes], target: Target) -> dict[str, bytes]:
        """Return all the code that the loader needs, by name."""
        raise Error(f"the code generator of target '{target}' has no method 'link'; its plugin must define one")

    def renamed(self, code: bytes, old: str, new: str) -> bytes:
        """Return what `compile` gave for the kernel named `old`, as it would be for one named `new`.

        With this method, models take kernels from each other's cache entries. Define it only if each kernel is one
        launch on the host, and if its code cannot go stale.
        """
        raise NotImplementedError

    def package(self, artifact: Artifact, name: str, target: Target) -> dict[str, bytes] | None:
        """Return the files of an export as a native library, by name. With None, an export holds what `link` gave."""
        return None

    def source(self, kernel: FlatKernel, target: Target) -> str:
        """Return a kernel's code for people to read. By default it is what `compile` gives, as text."""
        return self.compile([kernel], 1, target)[0].decode(errors="replace")

    def assembly(self, kernel: FlatKernel, target: Target) -> str:
        raise Error(f"target '{target}' leaves the assembly to its driver; see its source with --code")


class Finding(NamedTuple):
    """A line of `tilewright doctor`: a device, an emulator or a tool, and what is known of it."""

    subject: str
    detail: str
    remedy: str | None = None
    """How to get the thing, if it is missing."""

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
    codegen: Codegen | Any | None = None
    """A `Codegen`, or any object that has its methods."""
    interpreter: Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Executable] | None = None
    """In place of a code generator: given inputs, counts and outputs, it runs their computes just as they are."""

    def __post_init__(self) -> None:
        if self.codegen is not None:
            object.__setattr__(self, "codegen", with_defaults(self.codegen, Codegen))
