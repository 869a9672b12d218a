"""The threads on which `run_async` runs models."""

import functools
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tilewright.target import host

Callback = Callable[[list[Any], Any, str], None]
"""Takes the results, the caller's own data, and an error's message, which is empty if all went well."""


def run_in_background(run: Callable[[], list[Any]], callback: Callback, user_data: Any) -> None:
    def work() -> None:
        try:
            results = run()
            message = ""
        except Exception as problem:
            results = []
            message = str(problem) or repr(problem)
        try:
            callback(results, user_data, message)
        except Exception:
            logging.getLogger("tilewright").exception("the callback of run_async failed")

    _executor(os.getpid()).submit(work)


@functools.cache
def _executor(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has its own."""
    return ThreadPoolExecutor(host.default_threads(), "tilewright-run-async")
