"""How a compile reports its progress."""

import contextlib
from collections.abc import Callable

from tilewright.errors import Error
from tilewright.terminal import progress_bar

Progress = Callable[[int, int, str], None]
"""Told how many steps are done, how many there are, and what is being worked on."""


def reporting(progress: Progress | bool | None) -> contextlib.AbstractContextManager[Progress | None]:
    """Give the function that one compile reports to, for a user's `progress=`.

    None asks for a bar if the compile takes long, True for a bar at once, and False for none.
    """
    if progress is None or progress is True:
        return progress_bar("Compiling", "reading the model", waits=progress is None)
    if progress is not False and not callable(progress):
        raise Error(f"progress must be a function, True, False or None, got {progress!r}")
    return contextlib.nullcontext(None if progress is False else progress)
