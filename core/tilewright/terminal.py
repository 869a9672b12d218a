"""A progress bar on standard error. Names come from users' files, so they are shown as text and never as markup."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tilewright.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 2.0
"""How long work may take before its bar appears without being asked for."""

_screen = threading.Lock()
"""Held by the bar that is showing. The bars of several threads would draw over each other."""


@contextlib.contextmanager
def progress_bar(
    title: str = "Compiling", what: str = "", *, waits: bool = False
) -> Iterator[Callable[[int, int, str], None]]:
    """Show a bar on standard error, if that is a terminal and `TILEWRIGHT_PROGRESS` is not 0.

    It appears after `QUIET_SECONDS`, or at the first report unless it `waits`. So a cache hit has none. `what` is
    its label until that report.
    """
    if not _is_wanted():
        yield lambda done, total, what: None
        return
    bar = _Bar(title, what)
    timer = threading.Timer(QUIET_SECONDS, bar.show)

    def report(done: int, total: int, what: str) -> None:
        bar.update(done, total, what)
        if not waits or timer.finished.is_set():
            bar.show()

    timer.daemon = True
    timer.start()
    try:
        yield report
    finally:
        timer.cancel()
        bar.close()


def _is_wanted() -> bool:
    try:
        return os.environ.get("TILEWRIGHT_PROGRESS") != "0" and sys.stderr.isatty()
    except (AttributeError, ValueError):  # The program has no standard error, or has closed it.
        return False


class _Bar:
    """The timer's thread and the working thread may both call it."""

    def __init__(self, title: str, what: str) -> None:
        self._title = title
        self._started = time.monotonic()
        self._latest: tuple[int, int | None, str] = (0, None, what)
        self._display: Progress | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def update(self, done: int, total: int, what: str) -> None:
        with self._lock:
            self._latest = (done, total, what)
            self._pass_on_latest()

    def show(self) -> None:
        with self._lock:
            if self._is_closed or self._display is not None or not _screen.acquire(blocking=False):
                return
            self._display = _new_display(self._title)
            self._display.add_task("", total=None)
            self._display.tasks[0].start_time = self._started
            self._pass_on_latest()
            self._display.start()
            if self._display.console.is_dumb_terminal:  # It cannot redraw a line, so it gets no bar.
                self._display.console.print(f"{self._title}...")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._display is not None:
                _screen.release()
                self._display.stop()

    def _pass_on_latest(self) -> None:
        if self._display is not None:
            done, total, what = self._latest
            self._display.update(self._display.task_ids[0], completed=done, total=total, description=printable(what))


def _new_display(title: str) -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
    from rich.table import Column

    label = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = (TextColumn(title), BarColumn(30), MofNCompleteColumn(), TimeElapsedColumn(), label)
    # What the program's other threads print must still go to standard output.
    return Progress(*columns, console=Console(stderr=True), transient=True, expand=True, redirect_stdout=False)
