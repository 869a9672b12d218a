"""The errors that tilewright raises on purpose."""


class Error(Exception):
    """Base of every deliberate error. The message names the cause and, where there is one, a way out."""


class LimitError(Error):
    """A schedule needs more threads or memory than its device has. A config with smaller tiles may fit."""

    def __init__(self, message: str, threads: int | None = None) -> None:
        super().__init__(message)
        self.threads = threads
        """If a kernel turned out to allow fewer threads than the device does: how many."""
