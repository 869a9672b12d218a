"""Rewrites of the model graph, as data: a pattern of operators, and a function that makes what replaces them.

    x = Value("x")

    @rewrite("mine.swish", Op("multiply", x, Op("sigmoid", x)))
    def gather_swish(match: Match) -> Tensor | None:
        return swish(match["x"])

`graph/matching.py` finds the patterns, and `graph/rewriting.py` puts the replacements in.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from tilewright.dispatch.template import Template
from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.target import Target

RewritePhase: TypeAlias = Literal["imported", "quantised", "folded", "laid_out"]
"""When a rewrite runs. `graph/passes.py` has the order, and says what the graph is like in each."""


class Pattern:
    """Describes a tensor by the operators that make it. What it matches is kept under its `name`, if it has one."""

    name: str | None = None


@dataclass(frozen=True)
class Value(Pattern):
    """Any operand. A name that a pattern uses twice must match the same operand twice."""

    name: str | None = None


@dataclass(frozen=True)
class Const(Pattern):
    """A tensor whose values are known while compiling."""

    name: str | None = None


@dataclass(frozen=True)
class Number(Pattern):
    """A Python number, or a constant of one element. It is kept as a Python number."""

    name: str | None = None


class Op(Pattern):
    """The result of an operator, or of one of several, or with None of any, whose first operands match these patterns.

    The operands of a commutative operator match in either order. Keywords give the values that its attributes must
    have. Unless it is the whole pattern, nothing outside the match may read it, since it would then be computed twice.
    `shared=True` lifts that condition.
    """

    def __init__(
        self,
        ops: str | Sequence[str] | None,
        /,
        *operands: Pattern,
        name: str | None = None,
        shared: bool = False,
        **attrs: Any,
    ) -> None:
        if strays := [operand for operand in operands if not isinstance(operand, Pattern)]:
            raise Error(f"the operands of Op({ops!r}) must be patterns, such as Value('x'), got {strays[0]!r}")
        self.ops = (ops,) if isinstance(ops, str) else ops
        self.operands = operands
        self.name = name
        self.shared = shared
        self.attrs = attrs


class OneOf(Pattern):
    """Whatever the first of these patterns that can match matches."""

    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices


def keeps_elements(node: Tensor, operand: Tensor) -> bool:
    """Whether `node` is an elementwise operator's result, and has the shape of this operand of it."""
    return node.call is not None and node.call.elementwise and node.shape == operand.shape


@dataclass(frozen=True)
class Chain(Pattern):
    """What `source` matches, after any number of elementwise operators that keep its shape, or after none.

    Those operators may branch and join, and may have other operands. Their results are kept as a list, in order.
    `through(node, operand)` can say instead which steps the chain may take.
    """

    source: Pattern
    name: str | None = None
    through: Callable[[Tensor, Tensor], bool] = keeps_elements


class Match(abc.ABC):
    """One place where a pattern was found, and what a rewrite may ask about the graph around it."""

    result: Tensor
    """The tensor that the whole pattern matched."""
    target: Target

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """The names, in the model's file, of the nodes that were matched."""

    @abc.abstractmethod
    def __getitem__(self, name: str) -> Any:
        """What the pattern of this name matched."""

    @abc.abstractmethod
    def __contains__(self, name: str) -> bool:
        """Whether a pattern of this name took part. One in a choice of `OneOf` may not have."""

    @abc.abstractmethod
    def readers(self, tensor: Tensor) -> Sequence[Tensor | None]:
        """The results of the operators that read a tensor. None stands for the caller, who reads the outputs."""

    @abc.abstractmethod
    def template_for(self, tensor: Tensor) -> Template | None:
        """The template that would compute an operator's result on this target, or None if all decline."""

    @abc.abstractmethod
    def estimate(self, tensor: Tensor) -> float:
        """That template's estimate of its cost; infinite if there is none."""


Replacement: TypeAlias = Tensor | Mapping[Tensor, Tensor] | None
"""What takes the place of `match.result`; or of each of several tensors; or None, to leave the graph as it is."""


@dataclass(frozen=True)
class Rewrite:
    """Wherever `pattern` is found in `phase`, `replace` is asked for a tensor of the same shape, dtype and values."""

    name: str
    pattern: Op | OneOf
    replace: Callable[[Match], Replacement]
    phase: RewritePhase = "folded"
    target: str | None = None
    """The key that a target must have for it to apply. With None, it applies on every target."""


def rewrite(
    name: str, pattern: Op | OneOf, *, phase: RewritePhase = "folded", target: str | None = None
) -> Callable[[Callable[[Match], Replacement]], Rewrite]:
    """Make a function into a `Rewrite`, for `registry.add_rewrites`."""
    if not isinstance(pattern, Op | OneOf):
        raise Error(f"the pattern of rewrite '{name}' must be an Op or a OneOf, got {pattern!r}")
    if phase not in get_args(RewritePhase):
        raise Error(f"the phase of rewrite '{name}' must be one of {', '.join(get_args(RewritePhase))}, got {phase!r}")
    return lambda replace: Rewrite(name, pattern, replace, phase, target)
