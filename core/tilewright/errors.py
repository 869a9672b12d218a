"""The errors that tilewright raises on purpose, and how to show a message safely."""


class Error(Exception):
    """Base of every deliberate error. The message names the cause and, where there is one, a way out."""


class LimitError(Error):
    """A schedule needs more threads or memory than its device has. A config with smaller tiles may fit."""

    def __init__(self, message: str, threads: int | None = None) -> None:
        super().__init__(message)
        self.threads = threads
        """If a kernel turned out to allow fewer threads than the device does: how many."""


def printable(text: str) -> str:
    """The text with each control character escaped, so that a name from a file cannot command the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
