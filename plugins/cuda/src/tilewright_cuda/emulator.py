"""`device="emulated"`: the kernels' own text, compiled as C++ behind `emulator.h` and run on the CPU.

It reports a barrier that not all threads reach, and a misaligned vector. Each buffer ends at a page that faults.
"""

import ctypes
import mmap
import os
import re
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path

import numpy as np

from tilewright import Error
from tilewright.plugin.runtime import Array, DeviceArray, KernelCall, Request, memory_bytes, processor_name
from tilewright_cuda.arrays import LESS_MEMORY, CUDADevice, Pointer, packed_arguments
from tilewright_cuda.prelude import ALIGNMENT, PRELUDE

_FLAGS = "-std=c++17 -O1 -w -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE -fcf-protection=none"
_FAULTS = {1: "has a barrier that some threads never reach", 2: "uses a misaligned vector", 4: "has no room for stacks"}
_MOST_LOG = 3000

_blocks: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
"""All the emulated memory, by its address."""


def compiler() -> str:
    if (found := shutil.which("g++")) is None:
        raise Error("the CUDA emulator needs g++, which is not on the PATH; apt-get install g++")
    return found


def build(kernels: Mapping[str, str]) -> bytes:
    """Compile kernels to a shared library. It has `int launch_NAME(const unsigned sizes[6], const char* arguments)`."""
    parts = [resources.files(__package__).joinpath("emulator.h").read_text(), PRELUDE, *kernels.values()]
    for name, text in kernels.items():
        waits = "true" if re.search(r"__syncthreads\(|__shfl_sync\(|tw_mma_m", text) else "false"
        body = f"return emulator::launch({name}, {waits}, sizes, packed);"
        parts.append(f'extern "C" int launch_{name}(const unsigned* sizes, const char* packed) {{ {body} }}')
    flags = [flag for flag in _FLAGS.split() if "cf-protection" not in flag or os.uname().machine == "x86_64"]
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler(), *flags, "-x", "c++", "-", "-o", f"{folder}/kernels.so"]
        done = subprocess.run(command, input="\n".join(parts), capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Error(f"g++ failed on the emulated kernels; it must know C++17. Its log: {done.stderr[:_MOST_LOG]}")
        return Path(folder, "kernels.so").read_bytes()


class EmulatedDevice(CUDADevice):
    def __init__(self, library: bytes) -> None:
        self.name = f"CUDA emulated on {processor_name()}"
        try:
            with tempfile.NamedTemporaryFile(suffix=".so") as file:
                file.write(library)
                file.flush()
                self._library = ctypes.CDLL(file.name)
        except OSError as problem:
            raise Error(f"the emulated kernels do not load ({problem}); set TMPDIR to a folder for programs") from None
        weakref.finalize(self, ctypes.CDLL(None).dlclose, ctypes.c_void_p(self._library._handle)).atexit = False

    def allocate(self, requests: Sequence[Request], purpose: str) -> list[Pointer]:
        total = sum(request.bytes for request in requests)
        try:
            if total > memory_bytes():
                raise MemoryError
            return [_fenced(request.bytes) for request in requests]
        except (MemoryError, OSError):
            raise Error(
                f"{self.name} is out of memory: cannot allocate {total >> 20:,} MB for {purpose}; {LESS_MEMORY}"
            ) from None

    def upload(self, memory: Pointer, array: Array | DeviceArray) -> None:
        ctypes.memmove(memory.address, _address(array), array.nbytes)

    def download(self, memory: Pointer, array: Array | DeviceArray) -> None:
        ctypes.memmove(_address(array), memory.address, array.nbytes)

    def fetch(self, pointer: Pointer, array: Array) -> Array:
        self.download(pointer, array)
        return array

    def require_own(self, address: int, size: int, what: str) -> None:
        spans = ((start, start + block.size - mmap.PAGESIZE) for start, block in list(_blocks.items()))
        if not any(start <= address and address + size <= end for start, end in spans):
            raise Error(f"{what} is not in the emulator's memory; pass a NumPy array, or use a real device")

    def wait(self) -> None:
        """Do nothing, because each call has finished by the time that it returns."""

    def record(self, calls: Sequence[KernelCall]) -> Callable[[], None]:
        launches = [(call, packed_arguments(call)) for call in calls]

        def play() -> None:
            for call, arguments in launches:
                sizes = (ctypes.c_uint * 6)(*call.blocks, *call.threads)
                if status := getattr(self._library, f"launch_{call.kernel}")(sizes, arguments):
                    fault = " and ".join(text for bit, text in _FAULTS.items() if status & bit)
                    raise Error(
                        f"the emulator finds that {call.kernel} {fault}; that is a fault in its schedule or in us"
                    )

        return play

    def time(self, calls: Sequence[KernelCall]) -> list[float]:
        seconds = []
        for call in calls:
            start = time.perf_counter()
            self.record([call])()
            seconds.append(time.perf_counter() - start)
        return seconds


def _address(array: Array | DeviceArray) -> int:
    return array.address if isinstance(array, DeviceArray) else array.ctypes.data


def _fenced(size: int) -> Pointer:
    """Allocate memory that ends, as nearly as alignment allows, at a page that faults."""
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + room), mmap.PAGESIZE, 0)
    _blocks[block.ctypes.data] = block
    return Pointer(block.ctypes.data + (room - size) // ALIGNMENT * ALIGNMENT, block)
