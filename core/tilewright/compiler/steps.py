"""A model as a list of scheduled kernels, each with what to pass it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.compiler.kernel_identity import KernelIdentity
from tilewright.dispatch.knobs import Config, Knobs
from tilewright.dispatch.registry import Verdict
from tilewright.dispatch.template import Rule, Template
from tilewright.evaluate import evaluate
from tilewright.ir.index import Index, Size, as_index
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Array, Tensor, stages
from tilewright.ir.tree import LoopTree


class Use(NamedTuple):
    """A template or a rule that has scheduled part of a kernel."""

    owner: Template | Rule
    knobs: Knobs
    config: Config
    block: str = ""
    verdicts: Sequence[Verdict] = ()
    """For a rule, what each rule that was offered this `block` answered."""
    is_tuned: bool = False


@dataclass(eq=False)
class KernelSource:
    """A kernel that has yet to be lowered. It is scheduled only if something asks for its `tree` or its `uses`."""

    draft: LoopTree
    """The tree, which may not be scheduled yet. Its inputs and outputs are final."""
    label: str
    operands: frozenset[Tensor] = frozenset()
    """The inputs that a template's own operator reads, and not those that only its epilogue reads."""
    schedule: Callable[[], Sequence[Use]] = tuple
    """Schedules the draft in place the first time that it is called, and says what did so."""
    identity: KernelIdentity | None = None
    renames: tuple[KernelSource, Rewriter] | None = None
    """If this is another kernel, launched with other symbolic sizes: that kernel, and what exchanges the sizes."""

    @property
    def tree(self) -> LoopTree:
        self.schedule()
        return self.draft

    @property
    def uses(self) -> Sequence[Use]:
        return self.schedule()

    @property
    def original(self) -> KernelSource:
        """The kernel whose code this one runs."""
        return self if self.renames is None else self.renames[0].original

    def size(self, in_tree: Size) -> Index:
        """Return what a size of the tree, or of the code that is made from it, stands for in this kernel."""
        return as_index(in_tree) if self.renames is None else self.renames[1].index(self.renames[0].size(in_tree))

    @property
    def parameters(self) -> list[Tensor]:
        return [*self.draft.inputs, *self.draft.outputs]


@dataclass(frozen=True)
class Packed:
    """A constant argument.

    Its value is that of `recipe`, with each placeholder replaced by the constant paired with it.
    """

    recipe: Tensor
    constants: tuple[tuple[Tensor, Tensor], ...] = ()

    def value(self) -> Array:
        return evaluate([self.recipe], {placeholder: evaluate([actual])[0] for placeholder, actual in self.constants})[
            0
        ]


Argument = Tensor | Packed


def argument_for(tensor: Tensor, actual: Mapping[Tensor, Tensor]) -> Argument:
    """What to pass for a kernel's input, given the tensors that its placeholders stand for."""
    if tensor in actual:
        return actual[tensor]
    leaves = dict.fromkeys(x for stage in stages([tensor]) for x in stage.inputs if x in actual)
    return Packed(tensor, tuple((leaf, actual[leaf]) for leaf in leaves))


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a kernel in a model, with what to pass for each of its parameters."""

    kernel: KernelSource
    arguments: list[Argument]
    label: str
    phase: int
