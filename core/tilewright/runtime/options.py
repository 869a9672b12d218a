"""What a user asks of a compile, besides the model."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from tilewright.errors import Error
from tilewright.runtime import abi
from tilewright.target import host

_PRECISIONS = ("float32", "float16", "int8")


@dataclass(frozen=True)
class LogFile:
    """A tuning log as it was at one moment, since a tuner may be adding to it."""

    path: str
    digest: str
    data: bytes = field(repr=False, compare=False)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> LogFile:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"a tuning log must be given by its path, got {path!r}")
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise ValueError("it is not a regular file")
            data = Path(path).read_bytes()
        except (OSError, ValueError) as problem:
            cause = getattr(problem, "strerror", problem)
            raise Error(f"{path}: {cause}; expected a log that 'tilewright tune' wrote") from None
        return LogFile(os.fsdecode(path), xxhash.xxh3_128_hexdigest(data), data)


@dataclass(frozen=True)
class Options:
    target: str
    threads: int
    device: str | None = None
    precision: str = "float32"
    winograd: bool = True
    is_export: bool = False
    """Whether the code is for another machine, so that this one need not be able to run it."""
    records: LogFile | None = None
    state: tuple[tuple[str, str], ...] = ()
    """The name of each input that is kept between runs, and that of the output which is its next value."""
    state_precision: str = "float32"

    @property
    def is_stand_in(self) -> bool:
        """Whether the code runs on something that only acts as the target does, so that its times mean nothing."""
        return self.device in ("emulated", "oclgrind")

    @property
    def variant(self) -> str:
        """What follows the colon in the target's name."""
        return self.target.partition(":")[2]

    @staticmethod
    def checked(
        target: str,
        threads: int | None = None,
        device: str | int | None = None,
        precision: str = "float32",
        winograd: bool = True,
        records: str | os.PathLike[str] | None = None,
    ) -> Options:
        if not isinstance(target, str):
            raise Error(f"target must be a name such as 'cpu', got {target!r}")
        if threads is None:
            threads = min(host.default_threads(), abi.MAX_THREADS)
        if not hasattr(threads, "__index__") or not 1 <= threads <= abi.MAX_THREADS:
            raise Error(f"threads must be a whole number from 1 to {abi.MAX_THREADS}, got {threads!r}")
        if isinstance(device, bool) or not (isinstance(device, str | None) or hasattr(device, "__index__")):
            raise Error(f"device must be a name, an index or 'emulated', got {device!r}")
        precision = checked_choice("precision", precision, _PRECISIONS)
        if not isinstance(winograd, bool):
            raise Error(f"winograd must be True or False, got {winograd!r}")
        where = None if device is None else str(device)
        log = None if records is None else LogFile.read(records)
        return Options(target, int(threads), where, precision, winograd, records=log)


def checked_choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        *others, last = map(repr, choices)
        raise Error(f"{name} must be {', '.join(others)} or {last}, got {value!r}")
    return str(value)
