"""What a user asks of a compile, besides the model."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.runtime import abi
from tilewright.target import host

Values = tuple[tuple[str, tuple[int, ...], bytes], ...]
PRECISIONS = ("float32", "float16")


@dataclass(frozen=True)
class Options:
    target: str
    threads: int
    device: str | None = None
    precision: str = "float32"
    winograd: bool = True
    values: Values = ()
    """The name, shape and bytes of each input that the model is specialised on."""
    is_export: bool = False
    """Whether the code is for another machine, so that this one need not be able to run it."""

    @property
    def variant(self) -> str:
        """What follows the colon in the target's name."""
        return self.target.partition(":")[2]

    @staticmethod
    def checked(
        target: str, threads: int | None, device: str | int | None, precision: str, winograd: bool = True
    ) -> Options:
        if not isinstance(target, str):
            raise Error(f"target must be a name such as 'cpu', got {target!r}")
        if threads is None:
            threads = min(host.default_threads(), abi.MAX_THREADS)
        if not hasattr(threads, "__index__") or not 1 <= threads <= abi.MAX_THREADS:
            raise Error(f"threads must be a whole number from 1 to {abi.MAX_THREADS}, got {threads!r}")
        if isinstance(device, bool) or not (isinstance(device, str | None) or hasattr(device, "__index__")):
            raise Error(f"device must be a name, an index or 'emulated', got {device!r}")
        if not isinstance(precision, str) or precision not in PRECISIONS:
            raise Error(f"precision must be {' or '.join(map(repr, PRECISIONS))}, got {precision!r}")
        if not isinstance(winograd, bool):
            raise Error(f"winograd must be True or False, got {winograd!r}")
        return Options(target, int(threads), None if device is None else str(device), str(precision), winograd)
