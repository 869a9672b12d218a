"""Runs cases in a child process, so that one that crashes or hangs costs only itself."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.sandbox import Job, Parcel, Sandbox, Wrong
from tilewright.testing.case import Case, Failure, Unchecked


class Outcome(NamedTuple):
    case: Case
    verdict: str
    """ "passed", "failed" or "unchecked"."""
    notes: Sequence[str]
    """The report of a failure, the reason why nothing was checked, or the refusals on the way to a pass."""


def outcomes(cases: Iterable[Case], limit: float) -> Iterator[Outcome]:
    """`limit` is each case's, in seconds."""
    nothing = Parcel("nothing", pickle.dumps([None]))
    with contextlib.closing(Sandbox()) as sandbox, tempfile.TemporaryDirectory() as folder:
        for case in cases:
            (last_words := Path(folder, "trial")).write_text("")
            answer = sandbox.run(Job(_run, nothing, (case, last_words), limit))
            if not answer.failure:
                yield answer.value
            elif answer.failure == "wrong":
                yield Outcome(case, "failed", [answer.value])
            else:
                yield Outcome(case, "failed", [case.report(answer.value, last_words.read_text())])


def _run(_: None, case: Case, last_words: Path) -> Outcome:
    try:
        return Outcome(case, "passed", case.run(last_words.write_text))
    except Unchecked as reason:
        return Outcome(case, "unchecked", [str(reason)])
    except Failure as problem:
        raise Wrong(str(problem)) from None  # The next case then has a new process.
