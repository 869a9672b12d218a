"""A long compile shows a bar on a terminal. Here the wait before it appears is cut short."""

import contextlib
import os
import pty
import select
import sys

import numpy as np
import pytest

import tilewright as tw
from session_models import SHIFT, serialised
from tilewright import terminal
from tilewright.compiler import reading

WITHOUT_RANK = serialised("g (float[] x) => (float[] y) { y = Relu(x) }")
"""It is compiled at its first run."""


class Screen:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self._data = b""

    def text(self, wait=0):
        while select.select([self._descriptor], [], [], wait)[0]:
            self._data += os.read(self._descriptor, 1 << 16)
            wait = 0
        return self._data.decode(errors="replace")

    def wait_for(self, text):
        for _ in range(600):
            if text in self.text(wait=0.1):
                return
        pytest.fail(f"the terminal never showed {text!r}")


@contextlib.contextmanager
def on_a_terminal(monkeypatch, quiet_seconds):
    ours, theirs = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(terminal, "QUIET_SECONDS", quiet_seconds)
    with open(ours, "rb"), open(theirs, "w") as stream, contextlib.redirect_stderr(stream):
        yield Screen(ours)


def pause_reading(monkeypatch, until):
    read_model = reading.read_model

    def read_slowly(*arguments):
        graph = read_model(*arguments)
        until()
        return graph

    monkeypatch.setattr(reading, "read_model", read_slowly)


@pytest.mark.parametrize("is_at_first_run", [False, True])
def test_the_bar_appears_while_the_model_is_still_being_read(monkeypatch, capsys, is_at_first_run):
    session = tw.InferenceSession(WITHOUT_RANK)
    with on_a_terminal(monkeypatch, 0) as screen:
        pause_reading(monkeypatch, lambda: (screen.wait_for("reading the model"), print("the program's own")))
        if is_at_first_run:
            session.run(None, {"x": np.zeros(3, np.float32)})
        else:
            tw.compile(SHIFT)
        screen.wait_for("done")
        assert "Compiling" in screen.text()
        assert sys.stderr.isatty()
    assert capsys.readouterr().out == "the program's own\n"


@pytest.mark.parametrize(
    ("quiet_seconds", "progress", "variable", "is_shown"),
    [
        (600, None, "", False),
        (600, True, "", True),
        (0, False, "", False),
        (0, True, "0", False),
        (0, print, "", False),
    ],
)
def test_who_sees_a_bar(monkeypatch, quiet_seconds, progress, variable, is_shown):
    monkeypatch.setenv("TILEWRIGHT_PROGRESS", variable)
    with on_a_terminal(monkeypatch, quiet_seconds) as screen:
        tw.compile(SHIFT, progress=progress)
        assert ("optimising the graph" in screen.text(wait=60 if is_shown else 0)) == is_shown
        assert bool(screen.text()) == is_shown


def test_nothing_is_written_to_a_file_or_a_pipe(monkeypatch, capfd):
    monkeypatch.setenv("FORCE_COLOR", "1")
    tw.compile(SHIFT, progress=True)
    assert capfd.readouterr() == ("", "")
