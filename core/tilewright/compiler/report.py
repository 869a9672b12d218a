"""What a compile did, for the tools that show it. It only points at what the compiler had made anyway."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.compiler.keeping import KeptResults
from tilewright.compiler.steps import KernelSource
from tilewright.dispatch.backend import Backend
from tilewright.dispatch.registry import Verdict
from tilewright.graph.divide import Divided
from tilewright.graph.fuse import Group
from tilewright.ir.kernel import Buffer, FlatKernel
from tilewright.ir.tensor import Call, Tensor
from tilewright.runtime.artifact import Artifact
from tilewright.target import Target


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """One fused kernel of a model. Those of the same structure share their source and their code."""

    number: int
    """Its place in the order of the Plan."""
    part: int
    """The number of the plain graph that it belongs to. A model with no branch or loop has one."""
    group: Group
    source: KernelSource
    launches: Sequence[FlatKernel]
    """One on a CPU, and one for each nest on a GPU."""
    buffers: Mapping[Tensor, Buffer]
    """How the group's result, and each of its inputs that is no constant, is stored."""


@dataclass(frozen=True, eq=False)
class Report:
    artifact: Artifact
    backend: Backend
    target: Target
    model: Divided
    """Its parts have been through all their passes."""
    kernels: Sequence[FusedKernel]
    verdicts: Mapping[Call, Sequence[Verdict]]
    """On the templates for each call, as it was before its layouts were settled."""
    thread_limit: int | None
    """The most threads in a block, if a kernel's registers forced a narrower `target` than the backend described."""
    kept: KeptResults | None
    """What the extra outputs are, if the model was compiled to keep its kernels' results."""
