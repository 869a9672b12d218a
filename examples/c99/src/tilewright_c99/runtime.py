"""Runs a compiled model. The device is this process: its memory is byte arrays, and a launch is a function call."""

import ctypes
import tempfile
import time
from collections.abc import Callable, Sequence

import numpy as np

import tilewright as tw
from tilewright.plugin.runtime import Array, Artifact, DeviceExecutable, KernelCall, Request, memory_bytes
from tilewright_c99.toolchain import build


def load(artifact: Artifact, device: str | None) -> DeviceExecutable:
    if device is not None:
        raise tw.Error(f"target 'c99' has no devices; leave out device={device!r}")
    return DeviceExecutable(artifact, Host(artifact.code.get("library") or build(artifact.code["c"])))


class Host:
    name = "this machine"

    def __init__(self, library: bytes) -> None:
        try:
            with tempfile.NamedTemporaryFile(suffix=".so") as file:
                file.write(library)
                file.flush()
                self._library = ctypes.CDLL(file.name)
        except OSError as problem:
            raise tw.Error(f"the kernels do not load ({problem}); set TMPDIR to a folder for programs") from None

    def allocate(self, requests: Sequence[Request], purpose: str) -> list[Array]:
        if (total := sum(request.bytes for request in requests)) > memory_bytes():
            raise tw.Error(f"cannot allocate {total >> 20:,} MB for {purpose}; use smaller inputs")
        return [np.empty(request.bytes, np.uint8) for request in requests]

    def upload(self, memory: Array, array: Array) -> None:
        memory[: array.nbytes] = array.reshape(-1).view(np.uint8)

    def download(self, memory: Array, array: Array) -> None:
        array.reshape(-1).view(np.uint8)[:] = memory[: array.nbytes]

    def record(self, calls: Sequence[KernelCall]) -> Callable[[], None]:
        ready = [(self._library[call.kernel], [*map(_for_c, call.arguments)]) for call in calls]

        def play() -> None:
            for function, arguments in ready:
                function(*arguments)

        return play

    def time(self, calls: Sequence[KernelCall]) -> list[float]:
        seconds = []
        for call in calls:
            play, start = self.record([call]), time.perf_counter()
            play()
            seconds.append(time.perf_counter() - start)
        return seconds


def _for_c(argument: Array | np.int32 | np.int64) -> object:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data_as(ctypes.c_void_p)
    return (ctypes.c_int32 if argument.itemsize == 4 else ctypes.c_int64)(int(argument))
