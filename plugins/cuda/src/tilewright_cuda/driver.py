"""Finds NVIDIA's driver, pycuda and the cards."""

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilewright import Error
from tilewright_cuda.arrays import LESS_MEMORY

_OR_EMULATE = "or use device='emulated' to run on the CPU"
_owner: list[int] = []
_lock = threading.RLock()


@functools.cache
def library() -> ctypes.CDLL:
    """The driver's own library, for the few calls that pycuda lacks."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Error(f"there is no NVIDIA driver (libcuda.so.1); install one, {_OR_EMULATE}") from None


def version() -> str:
    number = ctypes.c_int()
    library().cuDriverGetVersion(ctypes.byref(number))
    return f"{number.value // 1000}.{number.value % 1000 // 10}"


def pycuda_version() -> str:
    try:
        return importlib.metadata.version("pycuda")
    except importlib.metadata.PackageNotFoundError:
        raise Error(
            f"pycuda is not installed; build it with 'sh plugins/cuda/install-pycuda.sh', {_OR_EMULATE}"
        ) from None


def api() -> Any:
    """The module `pycuda.driver`, once it has been initialised."""
    if _owner and _owner[0] != os.getpid():
        raise Error("CUDA cannot be used in a forked child; start processes by 'spawn', and compile in each")
    with _lock:
        return _api()


@functools.cache
def _api() -> Any:
    library()
    pycuda_version()
    try:
        import pycuda.driver
    except ImportError as problem:
        raise Error(f"pycuda does not load ({problem}); build it again against this driver, {_OR_EMULATE}") from None
    try:
        pycuda.driver.init()
    except pycuda.driver.Error as problem:
        raise Error(f"the NVIDIA driver finds no usable card ({problem}); check nvidia-smi, {_OR_EMULATE}") from None
    _owner.append(os.getpid())
    return pycuda.driver


@dataclass(frozen=True, eq=False)
class Card:
    number: int
    name: str
    architecture: int
    multiprocessors: int
    bytes: int

    def runs(self, architecture: int) -> bool:
        """Whether this card can run code that was compiled for an architecture."""
        return architecture // 10 == self.architecture // 10 and architecture <= self.architecture

    @contextlib.contextmanager
    def current(self) -> Iterator[Any]:
        """Enter the card's primary context, which PyTorch uses too. The thread's own context is restored afterwards."""
        cuda = api()
        try:
            with _lock:
                context = _primary_context(self.number)
            context.push()
            try:
                yield cuda
            finally:
                context.pop()
        except cuda.MemoryError as problem:
            raise Error(f"{self.name} is out of memory ({problem}); {LESS_MEMORY}") from None
        except cuda.Error as problem:
            advice = "check that its driver is for CUDA 13 or later, with 'tilewright doctor'"
            raise Error(f"{self.name} failed ({problem}); {advice}") from None


@functools.cache
def _primary_context(number: int) -> Any:
    context = api().Device(number).retain_primary_context()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))  # It outlives the interpreter, as others may be using it.
    return context


@functools.cache
def cards() -> list[Card]:
    cuda = api()
    found = []
    for number in range(cuda.Device.count()):
        device = cuda.Device(number)
        major, minor = device.compute_capability()
        multiprocessors = device.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        found.append(Card(number, device.name(), 10 * major + minor, multiprocessors, device.total_memory()))
    return found


def find(wanted: str | None) -> Card:
    """Find a card by its index or by part of its name. None gives the first card."""
    api()
    for card in cards():
        is_named = wanted and wanted.strip() and not wanted.isdecimal() and wanted.lower() in card.name.lower()
        if wanted in (None, str(card.number)) or is_named:
            return card
    listed = ", ".join(f"{card.number} ({card.name})" for card in cards()) or "none"
    raise Error(
        f"no CUDA device is {'there' if wanted is None else repr(wanted)}; the devices are {listed}, {_OR_EMULATE}"
    )
