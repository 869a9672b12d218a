"""Finds OpenCL devices: those whose drivers the system lists, and the emulators, which need no such entry."""

import ctypes
import functools
import importlib.metadata
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tilewright import Error

DriverDevice: TypeAlias = Any
DRIVER_ADVICE = "install its OpenCL driver, or use device='emulated' to run on the CPU"

_SUB_GROUP_SIZES_INTEL = 0x4108
_lock = threading.RLock()
_owner: list[int] = []


@dataclass(frozen=True)
class Emulator:
    """An OpenCL driver that runs on the CPU: its name, where to look for its library, and how to install it."""

    title: str
    libraries: Callable[[], Iterator[Path]]
    remedy: str


def _intel_libraries() -> Iterator[Path]:
    for distribution in importlib.metadata.distributions(name="intel-opencl-rt"):
        yield from (Path(str(file.locate())) for file in distribution.files or () if file.name == "libintelocl.so")


def _oclgrind_libraries() -> Iterator[Path]:
    for folder in ("/usr/lib/oclgrind", "/usr/lib", "/usr/lib64", "/usr/local/lib"):
        yield from Path(folder).glob("liboclgrind-rt-icd.*")


EMULATORS = {
    "emulated": Emulator(
        "Intel's OpenCL runtime for CPUs", _intel_libraries, "pip install './plugins/opencl[emulator]'"
    ),
    "oclgrind": Emulator("the checker Oclgrind", _oclgrind_libraries, "apt-get install oclgrind"),
}


def api() -> Any:
    """The module pyopencl, which is imported only when a device is wanted."""
    if _owner and _owner[0] != os.getpid():
        raise Error("OpenCL cannot be used in a forked child; start processes by 'spawn', and compile in each")
    try:
        import pyopencl
    except (ImportError, OSError) as problem:
        raise Error(f"pyopencl does not load ({problem}); pip install pyopencl") from None
    _owner[:] = [os.getpid()]
    return pyopencl


def installed() -> list[DriverDevice]:
    """The devices of all installed drivers. A number in `device=` is a position in this list."""
    cl = api()
    found = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # There is no driver at all.
        return []
    for platform in platforms:
        try:
            found += platform.get_devices()
        except cl.Error:  # A driver whose hardware is absent.
            continue
    return found


def find(wanted: str | None, target: str, vendor: str, kind: str = "GPU") -> DriverDevice:
    """Find a device by an emulator's name, an index, or part of its name.

    None is this vendor's first GPU or accelerator.
    """
    if wanted in EMULATORS:
        api()
        with _lock:
            return _emulated_device(wanted)
    found = installed()
    if wanted is None:
        is_gpu = api().device_type.GPU | api().device_type.ACCELERATOR
        matches = [d for d in found if d.type & is_gpu and vendor.lower() in f"{d.name} {d.vendor}".lower()]
    elif wanted.isdecimal():
        matches = [device for n, device in enumerate(found) if str(n) == wanted]
    else:
        matches = [device for device in found if wanted.lower() == name(device).lower()]
        if not matches and wanted.strip():
            matches = [d for d in found if wanted.lower() in f"{name(d)} {d.platform.name}".lower()]
    if matches:
        return matches[0]
    maker = vendor or "OpenCL"
    problem = f"target '{target}' finds no {maker} {kind}" if wanted is None else f"no device is {wanted!r}"
    if not found:
        raise Error(f"{problem}, as no OpenCL driver reports a device; {DRIVER_ADVICE}")
    listed = ", ".join(f"{n} ({name(device)})" for n, device in enumerate(found))
    raise Error(f"{problem}; set device= to one of {listed}, or to 'emulated' to run on the CPU")


@functools.cache
def _emulated_device(which: str) -> DriverDevice:
    """Load an emulator directly.

    A driver's objects carry their own table of functions, so the loader need not know it.
    """
    emulator = EMULATORS[which]
    path = next((path for path in emulator.libraries() if path.exists()), None)
    if path is None:
        raise Error(f"{emulator.title} is not installed; {emulator.remedy}")
    if which == "oclgrind":
        os.environ.setdefault("OCLGRIND_DATA_RACES", "1")
    try:
        lookup = ctypes.CDLL(str(path)).clGetExtensionFunctionAddress
        lookup.restype = ctypes.c_void_p
        lookup.argtypes = [ctypes.c_char_p]
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p)
        platform = ctypes.c_void_p()
        count = ctypes.c_uint()
        if status := signature(lookup(b"clIcdGetPlatformIDsKHR"))(1, ctypes.byref(platform), ctypes.byref(count)):
            raise OSError(f"OpenCL error {status}")
        return api().Platform.from_int_ptr(platform.value).get_devices()[0]
    except (OSError, AttributeError, IndexError, api().Error) as problem:
        raise Error(f"{emulator.title} does not start ({problem}); {emulator.remedy}") from None


def context(device: DriverDevice) -> Any:
    """The device's one context, which all models share."""
    with _lock:
        return _context(device)


@functools.cache
def _context(device: DriverDevice) -> Any:
    try:
        return api().Context([device])
    except api().Error as problem:
        raise Error(f"{name(device)} cannot be opened ({problem}); check its driver, or use another device") from None


def name(device: DriverDevice) -> str:
    return str(device.name).strip()


def identity(device: DriverDevice) -> str:
    """A text that names all that a program's binary depends on."""
    return " | ".join([name(device), device.platform.name, device.version, device.driver_version])


def summary(device: DriverDevice) -> str:
    fp16 = "fp16" if "cl_khr_fp16" in device.extensions.split() else "no fp16"
    return f"{name(device)}, {device.version.strip()}, {device.global_mem_size >> 20:,} MB, {fp16}"


def subgroup_sizes(device: DriverDevice) -> tuple[int, ...]:
    """The sizes of subgroup that a kernel may require, under Intel's extensions."""
    if not {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= set(device.extensions.split()):
        return ()
    # pyopencl lacks this query. clGetDeviceInfo is the fourth in the table that every driver's objects start with.
    table = ctypes.cast(device.int_ptr, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint, ctypes.c_size_t, *[ctypes.c_void_p] * 2)
    sizes = (ctypes.c_size_t * 16)()
    signature(table[3])(device.int_ptr, _SUB_GROUP_SIZES_INTEL, ctypes.sizeof(sizes), sizes, None)
    return tuple(size for size in sizes if size)


def image_dtypes(device: DriverDevice) -> tuple[str, ...]:
    cl = api()
    if not device.image_support:
        return ()
    formats = cl.get_supported_image_formats(context(device), cl.mem_flags.READ_WRITE, cl.mem_object_type.IMAGE2D)
    kinds = {form.channel_data_type for form in formats if form.channel_order == cl.channel_order.RGBA}
    wanted = {"float32": cl.channel_type.FLOAT, "float16": cl.channel_type.HALF_FLOAT}
    return tuple(dtype for dtype, kind in wanted.items() if kind in kinds)
