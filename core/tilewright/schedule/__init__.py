"""Schedules: a loop tree, and the primitives that rewrite it without changing what it computes."""

from tilewright.schedule.base import ScheduleError
from tilewright.schedule.caching import CachingPrimitives
from tilewright.schedule.intrinsics import IntrinsicPrimitives
from tilewright.schedule.reductions import ReductionPrimitives
from tilewright.schedule.shortening import ShorteningPrimitives
from tilewright.schedule.tiling import TilingPrimitives

__all__ = ["Schedule", "ScheduleError"]


class Schedule(IntrinsicPrimitives, CachingPrimitives, ReductionPrimitives, ShorteningPrimitives, TilingPrimitives):
    """The loop tree of one kernel. It starts with a plain nest for each compute that `outputs` depend on.

    Each primitive checks, then rewrites at once, so `print(schedule)` works at any step, and a `ScheduleError`
    leaves the schedule as it was. A loop's handle stays valid until that loop is itself replaced.
    """
