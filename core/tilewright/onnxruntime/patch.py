"""`tw.patch_onnxruntime`: makes programs that use ONNX Runtime run their models on tilewright."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Mapping
from typing import Any, Self

from tilewright.errors import Error
from tilewright.onnxruntime.redirecting import redirect
from tilewright.onnxruntime.session import COMPILE_OPTIONS, InferenceSession
from tilewright.onnxruntime.substituting import substitute
from tilewright.runtime.options import Options

_FOR_ONE_MODEL = {"shapes", "state"}
_INHERITED = "tilewright.patch_onnxruntime"

_lock = threading.Lock()
_in_force: list[Patch] = []
"""The patches that have not been undone, the latest last."""
_changes = contextlib.ExitStack()
"""Undoes what the first of them did to the process."""


def patch_onnxruntime(target: str | None = None, **options: Any) -> Patch:
    """Make every `onnxruntime.InferenceSession` that is created from now on run on tilewright.

    It does not matter whether a library was imported before, nor whether onnxruntime is installed. The keywords are
    those of `tw.compile`, for every session. The result can undo the patch, and does so at the end of a `with` block.
    """
    if unknown := sorted(options.keys() - (COMPILE_OPTIONS - _FOR_ONE_MODEL)):
        known = ", ".join(sorted(COMPILE_OPTIONS - _FOR_ONE_MODEL))
        raise Error(f"patch_onnxruntime has no option '{unknown[0]}'; its options are {known}")
    # A library may swallow the error of a later compile, so a mistake is best reported here.
    checked_early = {name: options[name] for name in options.keys() & {"threads", "device", "precision", "winograd"}}
    Options.checked("cpu" if target is None else target, **checked_early)
    return Patch(options if target is None else {**options, "target": target})


class Patch:
    """It is in force from when it is made. Of several, the options of a later one come before an earlier one's."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        with _lock:
            if not _in_force:
                _changes.enter_context(_apply())
            _in_force.append(self)

    def undo(self) -> None:
        """Sessions that were made meanwhile stay on tilewright. ONNX Runtime is back once every patch is undone."""
        with _lock:
            if self in _in_force:
                _in_force.remove(self)
            if not _in_force:
                _changes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


class PatchedSession(InferenceSession):
    """A session that was asked of ONNX Runtime, by a caller who may not know of tilewright."""

    _logs_errors = True
    """Some libraries catch every error and take another way, so the user is told by the log as well."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **_options_in_force() | options)


class _Inheritance:
    """Unpickling this puts the same patch in force in another process."""

    def __reduce__(self) -> tuple[Any, ...]:
        options = {name: value for name, value in _options_in_force().items() if not callable(value)}
        return _inherit, (options,)


def _inherit(options: Mapping[str, Any]) -> _Inheritance:
    Patch(options)
    return _Inheritance()


def _options_in_force() -> dict[str, Any]:
    return {name: value for patch in [*_in_force] for name, value in patch.options.items()}


def _apply() -> contextlib.ExitStack:
    """Change the process, and return what changes it back."""
    with contextlib.ExitStack() as changes:
        # Libraries set this before their own first import of it, which would now come too late.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
        except ImportError:
            substitute(PatchedSession, changes)
        else:
            redirect(onnxruntime, PatchedSession, changes)
        # A worker that is spawned, and not forked, would otherwise run on ONNX Runtime with nobody knowing.
        # multiprocessing sends this dict to each process that it starts, and has no public way to add to that.
        inherited = multiprocessing.current_process()._config  # type: ignore[attr-defined]
        inherited[_INHERITED] = _Inheritance()
        changes.callback(inherited.pop, _INHERITED, None)
        return changes.pop_all()
