"""Adds records to a log, so that a kill at any moment, or another tuner on the same file, spoils none."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator, Sequence

from tilewright.compiler import log
from tilewright.compiler.log import Record
from tilewright.errors import Error
from tilewright.runtime.options import LogFile

_TAIL = 1 << 20


class Journal:
    """A tuning log that is open for adding. `records` holds all that it had, and all that has been added."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Open or create the log, and fail at once if it cannot be read or written."""
        if not isinstance(path, str | os.PathLike):
            raise Error(f"log must be a path, such as 'tuned.jsonl', got {path!r}")
        self.path = os.fsdecode(path)
        self._is_new = not os.path.lexists(path)
        with self._opened():
            contents = LogFile.read(path)
        self.records, self.warnings = log.parse(contents)
        if contents.data.startswith(log.UTF16_MARKS):
            raise Error(f"{self.path}: a log in UTF-16 can be read, but not added to; save it as UTF-8")
        text = contents.data.decode(errors="replace").replace("\ufeff", "").strip()
        if not self.records and not log.is_torn(text) and log.START not in text:
            raise Error(f"{self.path}: it is not a tuning log; give the log a name of its own")

    def add(self, records: Sequence[Record]) -> None:
        """Append records in one write, which is on the disk when this returns. A torn last line is removed first."""
        data = "".join(record.line() for record in records).encode()
        with self._opened() as file:
            size = os.fstat(file).st_size
            if size and os.pread(file, 1, size - 1) != b"\n":
                tail = os.pread(file, _TAIL, max(size - _TAIL, 0)).rpartition(b"\n")[2]
                if log.is_torn(tail.decode(errors="replace").replace("\ufeff", "")):
                    os.ftruncate(file, size - len(tail))
                else:
                    data = b"\n" + data
            while data:
                data = data[os.write(file, data) :]
            os.fsync(file)
        self.records += records

    def discard_if_unused(self) -> None:
        with contextlib.suppress(OSError):
            if self._is_new and not os.path.getsize(self.path):
                os.unlink(self.path)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        except (OSError, ValueError) as problem:
            raise self._unwritable(getattr(problem, "strerror", problem)) from None
        try:
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise self._unwritable("it is not a regular file")
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
        except OSError as problem:
            raise self._unwritable(problem.strerror) from None
        finally:
            os.close(file)

    def _unwritable(self, cause: object) -> Error:
        return Error(f"{self.path}: cannot write the log: {cause}; choose a file that you can write to")
