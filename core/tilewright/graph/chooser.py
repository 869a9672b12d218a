"""What the graph's passes need to know of a target's templates."""

from typing import Protocol

from tilewright.dispatch.template import Template, Workload
from tilewright.ir.tensor import Call


class Chooser(Protocol):
    """Chooses templates for one target."""

    def workload(self, call: Call) -> Workload:
        """A call as a template sees it."""
        ...

    def choose(self, call: Call) -> tuple[Template, dict[str, str]] | None:
        """The template for a call and the layouts that it wants, or None if every template declines."""
        ...
