"""Runs a compiled model through pycuda: one stream, one arena, copies through pinned memory, and CUDA graphs."""

import contextlib
import ctypes
import itertools
import json
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright import Error
from tilewright.plugin.runtime import Array, Artifact, DeviceArray, DeviceExecutable, KernelCall, Request, Stale
from tilewright_cuda import driver, emulator
from tilewright_cuda.arrays import LESS_MEMORY, CUDADevice, Pointer, packed_arguments

_SPACING = 256
_PINNED_BYTES = 8 << 20
_NON_BLOCKING = 1
_RELAXED = 2
_DEVICE_ORDINAL = 9

_not_capturing = threading.RLock()
"""To wait for a whole context is an error while one of its streams is being captured."""


def load(artifact: Artifact, wanted: str | None) -> DeviceExecutable:
    if wanted == "emulated":
        library = artifact.code.get("emulator") or emulator.build(json.loads(artifact.code["source"]))
        return DeviceExecutable(artifact, emulator.EmulatedDevice(library))
    card = driver.find(wanted)
    if not card.runs(int(artifact.target.rpartition("_")[2])):
        raise Stale(
            f"the model was built for {artifact.target}, and {card.name} is sm_{card.architecture}; "
            f"export it again for cuda:sm_{card.architecture}"
        )
    return DeviceExecutable(artifact, _PyCUDADevice(card, artifact.code))


class _Held:
    """Frees the driver's objects in their context, whichever thread drops them. pycuda would leak them otherwise."""

    def __init__(
        self, card: driver.Card, objects: list[Any], release: Callable[[list[Any]], object] = list.clear
    ) -> None:
        self.objects = objects
        weakref.finalize(self, self._free, card, objects, release)

    @staticmethod
    def _free(card: driver.Card, objects: list[Any], release: Callable[[list[Any]], object]) -> None:
        with contextlib.suppress(Error), card.current():
            release(objects)


class _PyCUDADevice(CUDADevice):
    def __init__(self, card: driver.Card, code: Mapping[str, bytes]) -> None:
        self.name = card.name
        self._card = card
        self._staged = 0
        with card.current() as cuda:
            names = json.loads(code["modules"])
            modules = [cuda.module_from_buffer(code[f"cubin{number}"]) for number in range(len(names))]
            kernels = {
                name: module.get_function(name) for module, own in zip(modules, names, strict=True) for name in own
            }
            self._held = _Held(
                card, [cuda.Stream(_NON_BLOCKING), cuda.pagelocked_empty(_PINNED_BYTES, np.uint8), kernels, modules]
            )

    @property
    def _stream(self) -> Any:
        return self._held.objects[0]

    def allocate(self, requests: Sequence[Request], purpose: str) -> list[Pointer]:
        *starts, total = itertools.accumulate((-(-r.bytes // _SPACING) * _SPACING for r in requests), initial=0)
        with self._card.current() as cuda:
            try:
                arena = _Held(self._card, [cuda.mem_alloc(max(total, 1))])
            except (cuda.MemoryError, OverflowError):
                raise Error(
                    f"{self.name} is out of memory: cannot allocate {total >> 20:,} MB for {purpose}, as "
                    f"{cuda.mem_get_info()[0] >> 20:,} MB are free; {LESS_MEMORY}"
                ) from None
        return [Pointer(int(arena.objects[0]) + start, arena) for start in starts]

    def upload(self, memory: Pointer, array: Array | DeviceArray) -> None:
        with self._card.current() as cuda:
            if isinstance(array, DeviceArray):
                cuda.memcpy_dtod_async(memory.address, array.address, array.nbytes, self._stream)
                return
            data = array.reshape(-1).view(np.uint8)
            for start in range(0, data.size, _PINNED_BYTES):
                pinned = self._pinned(min(data.size - start, _PINNED_BYTES))
                pinned[:] = data[start : start + pinned.size]
                cuda.memcpy_htod_async(memory.address + start, pinned, self._stream)

    def download(self, memory: Pointer, array: Array | DeviceArray) -> None:
        with self._card.current() as cuda:
            if isinstance(array, DeviceArray):
                cuda.memcpy_dtod_async(array.address, memory.address, array.nbytes, self._stream)
                return
            data = array.reshape(-1).view(np.uint8)
            for start in range(0, data.size, _PINNED_BYTES):
                pinned = self._pinned(min(data.size - start, _PINNED_BYTES))
                cuda.memcpy_dtoh_async(pinned, memory.address + start, self._stream)
                self._stream.synchronize()
                data[start : start + pinned.size] = pinned
                self._staged = 0

    def _pinned(self, size: int) -> Any:
        """A part of the pinned memory that no copy is still using."""
        if self._staged + size > _PINNED_BYTES:
            self._stream.synchronize()
            self._staged = 0
        self._staged += size
        return self._held.objects[1][self._staged - size : self._staged]

    def fetch(self, pointer: Pointer, array: Array) -> Array:
        if array.size:
            with self._card.current() as cuda:
                cuda.memcpy_dtoh(array.reshape(-1).view(np.uint8), pointer.address)
        return array

    def require_own(self, address: int, size: int, what: str) -> None:
        number = ctypes.c_int(-1)
        with self._card.current():
            driver.library().cuPointerGetAttribute(ctypes.byref(number), _DEVICE_ORDINAL, ctypes.c_uint64(address))
        if number.value != self._card.number:
            raise Error(f"{what} is not in the memory of device {self._card.number} ({self.name}); copy it there")

    def wait(self) -> None:
        with _not_capturing, self._card.current() as cuda:
            cuda.Context.synchronize()

    def record(self, calls: Sequence[KernelCall]) -> Callable[[], None]:
        """The first run launches one by one. From the second on they are one CUDA graph, and one launch."""
        launches = [(call, packed_arguments(call)) for call in calls]
        runs = itertools.count()
        graphs = list[_Held]()

        def play() -> None:
            with self._card.current():
                if next(runs) == 1 and len(launches) > 1:
                    graphs.extend(self._captured(launches))
                if not graphs:
                    self._launch(launches)
                elif status := driver.library().cuGraphLaunch(
                    graphs[0].objects[0], ctypes.c_void_p(self._stream.handle)
                ):
                    raise Error(f"{self.name} failed (cuGraphLaunch gave error {status}); check its driver")

        return play

    def _launch(self, launches: Sequence[tuple[KernelCall, bytes]]) -> None:
        kernels = self._held.objects[2]
        stream = self._stream
        for call, arguments in launches:
            kernels[call.kernel]._launch_kernel(call.blocks, call.threads, arguments, 0, stream)

    def _captured(self, launches: Sequence[tuple[KernelCall, bytes]]) -> list[_Held]:
        """pycuda has no graphs, so this calls the driver. If that declines, the launches serve as they are."""
        library = driver.library()
        stream = ctypes.c_void_p(self._stream.handle)
        graph, ready = ctypes.c_void_p(), ctypes.c_void_p()
        with _not_capturing:
            if not (status := library.cuStreamBeginCapture_v2(stream, _RELAXED)):
                try:
                    self._launch(launches)
                finally:
                    status = library.cuStreamEndCapture(stream, ctypes.byref(graph))
        status = status or library.cuGraphInstantiateWithFlags(ctypes.byref(ready), graph, ctypes.c_ulonglong(0))
        if graph:
            library.cuGraphDestroy(graph)
        if status:
            logging.getLogger("tilewright").warning("no CUDA graph (error %d), so launches will cost more", status)
        return [] if status else [_Held(self._card, [ready], lambda held: library.cuGraphExecDestroy(held[0]))]

    def time(self, calls: Sequence[KernelCall]) -> list[float]:
        with self._card.current() as cuda:
            events = _Held(self._card, [cuda.Event() for _ in range(len(calls) + 1)])
            launches = [(call, packed_arguments(call)) for call in calls]
            for number in range(len(calls) + 1):
                events.objects[number].record(self._stream)
                self._launch(launches[number : number + 1])
            self._stream.synchronize()
            return [1e-3 * end.time_since(start) for start, end in itertools.pairwise(events.objects)]
