"""The two ways in which a backend says how to run something: a template for an operator, and a rule for a loop nest."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tilewright.dispatch.knobs import ByName, Config, Knobs
from tilewright.dispatch.stages import Stages
from tilewright.errors import Error
from tilewright.ir.index import Size
from tilewright.ir.tensor import Call, Tensor
from tilewright.ir.tree import Block
from tilewright.schedule import Schedule
from tilewright.target import Target


class Decline(Error):
    """Raised by `check`, with the reason, to leave a workload to another template or rule."""


@dataclass(frozen=True)
class Workload:
    """One use of an operator on a target."""

    call: Call
    inputs: tuple[Tensor, ...]
    constant: tuple[bool, ...]
    """Which inputs are known while compiling."""
    target: Target
    computed: Stages | None = None
    """What the template's `compute` returned. Only the workload that `schedule` gets has it."""

    @property
    def stages(self) -> Stages:
        """The stages that the template's `compute` returned, for its `schedule`."""
        if self.computed is None:
            raise Error("work.stages is what a template's compute returned, so only its schedule can use it")
        return self.computed

    @property
    def op(self) -> str:
        return self.call.op

    @property
    def attrs(self) -> Mapping[str, Any]:
        return ByName("attribute", self.call.attrs)


class Variant(NamedTuple):
    """Other values of some knobs, for the runs in which an open size is at most a limit.

    They reach `schedule` alone, so the variant shares the template's compute and its packed weights, unless it
    `recomputes`. Then they reach `compute` too, which must read the same inputs and pack no weights.
    """

    size: Size
    at_most: int
    config: Config
    recomputes: bool = False


class _Keyed(abc.ABC):
    op: ClassVar[str | None] = None
    target: ClassVar[str]
    name: ClassVar[str]

    def __init_subclass__(cls, **key: str) -> None:
        if unknown := key.keys() - {"op", "target", "name"}:
            raise Error(f"{cls.__name__} is keyed by op, target and name, not by {', '.join(unknown)}")
        for part, value in key.items():
            setattr(cls, part, value)

    @property
    def full_name(self) -> str:
        return _full_name(type(self))

    def __str__(self) -> str:
        return title_of(type(self))


def _full_name(cls: type[_Keyed]) -> str:
    return "/".join(filter(None, (cls.target, cls.op, cls.name)))


def title_of(cls: type[_Keyed]) -> str:
    """What errors call a template or a rule."""
    return f"{'rule' if cls.op is None else 'template'} '{_full_name(cls)}'"


class Template(_Keyed):
    """Knobs, compute and schedule for one operator.

    The key goes in the class statement: `class Mine(tw.Template, op="dense", target="cpu", name="mine")`.
    """

    reads_moved: ClassVar[bool] = False
    """Whether transposes and reshapes before the operator are better fused into its reads than copied."""
    multiplies_bytes: ClassVar[bool] = False
    """Whether it is made for int8 and uint8. Quantised models use it where its estimate is below that for floats."""
    packs_weights: ClassVar[bool] = True
    """Whether its stages that read only constants run while compiling. If not, they are its own to schedule."""

    @classmethod
    def for_ops(cls, *ops: str) -> list[type[Template]]:
        """The same template under each of several operators."""
        return [
            type(cls.__name__, (cls,), {"__doc__": cls.__doc__, "__module__": cls.__module__, "op": op}) for op in ops
        ]

    def check(self, work: Workload) -> None:
        """Raise `Decline` if this template should not run the workload."""

    def estimate(self, work: Workload) -> float:
        """The time that it takes, where 1 is the time of the plain algorithm, well scheduled on the same target.

        The templates under all of a target's keys compete. The lowest estimate wins, and a tie goes to the most
        specific key.
        """
        return 1.0

    def layouts(self, work: Workload) -> Mapping[str, str]:
        """The `layout` of the first input and the `out_layout` that this template wants, for operators that have them.

        With only an `out_layout`, the input stays in whatever order it has. `knobs`, `compute` and `schedule` get the
        workload in these layouts.
        """
        return {}

    def stages_input(self, work: Workload) -> bool:
        """Whether the nodes that make the first input should join the kernel, which computes them a tile at a time."""
        return False

    def knobs(self, work: Workload) -> Knobs:
        """The defaults must be fast, so work them out from `work.target`."""
        return {}

    def variants(self, work: Workload, config: Config) -> Sequence[Variant]:
        """The variants that suit small values of an open size better than `config` does, the smallest limit first."""
        return ()

    def upgrade(self, work: Workload, config: Config) -> Config:
        """Translate a logged or forced config, which may have an earlier release's knobs, to today's knobs."""
        return config

    def compute(self, work: Workload, config: Config) -> Tensor | Stages:
        """The operator's result, by any stages. Those that read only constants (packing) run while compiling.

        To name stages for `schedule`, return them in a `Stages` record. For a bare tensor, such as the operator's own
        result, the record is made by `Stages.between`.
        """
        return work.call.apply(work.inputs)

    @abc.abstractmethod
    def schedule(self, s: Schedule, work: Workload, config: Config) -> None:
        """Schedule `s.output`, which has the result's shape and holds any fused epilogue, and the stages before it.

        If the result is a reduction, `s.output` reads it; otherwise it has been inlined there. Stages that are left
        alone go to the rules.
        """


class Rule(_Keyed):
    """A template with no operator: it schedules any block whose loop structure it recognises."""

    is_for_steps: ClassVar[bool] = False
    """Whether it is offered the first store of each nest of a serial block, in place of the pure blocks."""
    is_for_scans: ClassVar[bool] = False
    """Whether it is offered the first block of each scan, in place of other blocks. It schedules the whole scan."""

    def check(self, s: Schedule, block: Block, target: Target) -> None:
        """Raise `Decline` if this rule should not schedule the block."""

    def estimate(self, s: Schedule, block: Block, target: Target) -> float:
        """The time that it takes, where 1 is the time of a general rule. Rules compete just as templates do."""
        return 1.0

    def knobs(self, s: Schedule, block: Block, target: Target) -> Knobs:
        return {}

    @abc.abstractmethod
    def schedule(self, s: Schedule, block: Block, target: Target, config: Config) -> None:
        """The block still has its plain nest. The rule may take along consumers that do too."""
