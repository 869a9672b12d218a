"""The process's one thread pool. Its code is emitted with each model; the first copy to be loaded serves them all."""

import ctypes
import os
import threading
from typing import TypeVar

from tilewright.errors import Error
from tilewright.runtime import abi, memory
from tilewright.runtime.jit import Library

_Kept = TypeVar("_Kept")


class _Pool:
    def __init__(self) -> None:
        self.parallel = 0
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Start over with no workers, as a forked child must."""
        self._lock = threading.Lock()
        self.threads = 0
        self.address = 0

    def grow(self, threads: int, code: bytes) -> None:
        """Have at least this many threads, the caller's included."""
        with self._lock:
            if not self.parallel:
                library = _keep_forever(Library([code]))
                start_type = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)
                self._start = start_type(library.address("tw_pool_start"))
                self.parallel = library.address("tw_parallel")
            if not self.address:
                size = (abi.MAX_THREADS + 1) * abi.POOL_RECORD_BYTES
                self.address = _keep_forever(memory.allocate(size, "the thread pool")).ctypes.data
                self.threads = 1
            while self.threads < threads:
                if errno := self._start(self.address, self.threads):
                    raise Error(f"cannot start {threads} threads ({os.strerror(errno)}); ask for fewer")
                self.threads += 1


def _keep_forever(value: _Kept) -> _Kept:
    """Workers outlive the interpreter, so neither their code nor their state may be freed at its exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


POOL = _Pool()
