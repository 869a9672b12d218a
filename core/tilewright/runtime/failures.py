"""Numbers every way in which a Plan's run can fail, so that machine code and kernels can report one as an integer."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.ir.index import Dim
from tilewright.ir.tensor import Check
from tilewright.runtime.plan import Enclosing, Phase, Plan, ReadSize, While, walk
from tilewright.runtime.sizes import TOO_LARGE_MESSAGE, Sizes, too_large_count

TOO_LARGE = 1
"""The number of the failure for arithmetic on sizes that overflows."""


@dataclass(frozen=True)
class RunFailure:
    message: str
    enclosing: Enclosing = ()
    uses: frozenset[object] = frozenset()
    """The sizes whose values explain it."""
    oversized: Dim | None = None
    """The size that the data made too large, if that is the failure."""

    @property
    def is_too_large(self) -> bool:
        return self.oversized is not None or self.message == TOO_LARGE_MESSAGE

    def text(self, sizes: Sizes | None = None) -> str:
        """Return the whole message. With `sizes`, it also gives the loops' iterations and the sizes' values."""
        parts = []
        for statement in self.enclosing:
            parts.append(statement.label)
            if sizes is not None and isinstance(statement, While):
                parts.append(f"iteration {sizes.values[statement.iteration]}")
        if sizes is None:
            parts.append(self.message)
        elif self.oversized is not None:
            parts.append(too_large_count(self.oversized, sizes.values[self.oversized]))
        else:
            parts.append(self.message + sizes.explain(self.uses))
        return ": ".join(filter(None, parts))


class Failures:
    """A check has one number, and a launch has one for each of its sites.

    A size that is read from data has two: the first for a negative value, and the second for one that is too large.
    """

    def __init__(self, plan: Plan) -> None:
        self.all = [RunFailure(TOO_LARGE_MESSAGE)]
        """In the order of their numbers, which start at 1."""
        self.first: dict[object, int] = {}
        """The first number of each statement or launch that can fail."""
        for statement, enclosing in walk(plan.body):
            if isinstance(statement, Check):
                self._add(statement, [RunFailure(statement.message, enclosing, statement.condition.uses)])
            elif isinstance(statement, ReadSize) and statement.message is not None:
                too_large = RunFailure(TOO_LARGE_MESSAGE, enclosing, oversized=statement.dim)
                self._add(statement, [RunFailure(statement.message, enclosing), too_large])
            elif isinstance(statement, Phase):
                for launch in statement.steps:
                    self._add(launch, [RunFailure(f"{launch.label}: {site}", enclosing) for site in launch.sites])

    def _add(self, owner: object, failures: list[RunFailure]) -> None:
        self.first[owner] = len(self.all) + 1
        self.all += failures

    def error(self, number: int, sizes: Sizes) -> Error:
        return Error(self.all[number - 1].text(sizes))
