"""How a compile reports its progress."""

from collections.abc import Callable

Progress = Callable[[int, int, str], None]
"""Told how many steps are done, how many there are, and what is being worked on."""
