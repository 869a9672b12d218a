"""When a loop is worth several threads. Schedules decide for fixed sizes, and the generated code for open ones."""

PARALLEL_POINTS = 1 << 14
"""Below this many elements, other threads cost more than they save."""
