"""What the graph's passes may know of an operator without looking at its computes."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


class Role(enum.Enum):
    """What an operator does with the axes of its inputs. It decides which layouts the operator can work in."""

    FIXED = enum.auto()
    """It needs its axes in the order in which they were written, or its template chooses a layout."""
    ELEMENTWISE = enum.auto()
    """It broadcasts its inputs and treats all axes alike."""
    ALONG = enum.auto()
    """It works along the axes that its `axis` attribute names, and treats the others alike."""
    PER_AXIS = enum.auto()
    """Its attributes have an entry for each axis."""
    REDUCES = enum.auto()
    """It reduces the axes that `axis` and `exclude` choose, in any order. They remain if `keepdims` is set."""
    REDUCES_IN_ORDER = enum.auto()
    """The same, but its result depends on the order of the reduced axes, as a position among them does."""
    CONSUMES_ALL = enum.auto()
    """It takes all the elements in any order, and its result has none of their axes."""
    RESHAPES = enum.auto()
    """It keeps the elements in row-major order."""
    TRANSPOSES = enum.auto()
    """It puts the axes in the order of its `axes` attribute."""
    CHANGES_LAYOUT = enum.auto()
    """It goes from the layout that its `source` attribute names to that of `destination`."""


@dataclass(frozen=True, eq=False)
class Operator:
    """A function of tensors that counts as one node of a graph. `tw.ops.operator` makes these."""

    name: str
    define: Callable[..., Any]
    """Takes each argument by keyword, and builds the computes."""
    positional: tuple[str, ...] = ()
    """The names of the parameters that can be given by position, in order."""
    role: Role = Role.FIXED
    neutral: Mapping[str, Any] = field(default_factory=dict)
    """With `Role.PER_AXIS`: for each such attribute, the entry that leaves an axis alone."""
    is_commutative: bool = False
    is_composite: bool = False
    """Whether it is made of other operators, and falls apart into them where no template takes it whole."""
    exact: tuple[str, ...] = ()
    """The parameters whose tensors must not be rounded to float16 for storage, such as a mask."""
