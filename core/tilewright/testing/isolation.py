"""Runs cases in a child process, so that one that crashes or hangs costs only itself."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.dispatch import plugins
from tilewright.testing.case import Case, Failure, Unchecked
from tilewright.tools.sandbox import NOTHING, Job, Sandbox, Wrong


class _Outcome(NamedTuple):
    verdict: str
    """One of "passed", "failed" and "unchecked"."""
    notes: Sequence[str]
    """The report of a failure, the reason why nothing was checked, or the refusals on the way to a pass."""


def outcomes(cases: Sequence[Case], limit: float) -> Iterator[_Outcome]:
    """Run the cases in order, and yield the outcome of each. `limit` is the time that one may take, in seconds."""
    plugins.installed().resolve(cases[0]._options)  # A missing device is one error, and not one for each case.
    with contextlib.closing(Sandbox()) as sandbox, tempfile.TemporaryDirectory() as folder:
        for case in cases:
            (trial_file := Path(folder, "trial")).write_text("")
            answer = sandbox.run(Job(_run, NOTHING, (case, trial_file), limit))
            if not answer.failure:
                yield answer.value
            elif answer.failure == "wrong":
                yield _Outcome("failed", [answer.value])
            else:
                yield _Outcome("failed", [case._report(answer.value, trial_file.read_text())])


def _run(_: None, case: Case, trial_file: Path) -> _Outcome:
    """Run one case in the child. It keeps its current workload in `trial_file`, for the report if it crashes."""
    try:
        return _Outcome("passed", case._run(trial_file.write_text))
    except Unchecked as reason:
        return _Outcome("unchecked", [str(reason)])
    except Failure as problem:
        raise Wrong(str(problem)) from None  # The next case then has a new process.
