"""Maps files into memory in such a way that nothing which happens to a file afterwards can reach its mapping.

Deleting or replacing a file leaves a mapping alone. Writing to it in place would change the numbers, and truncating it
would kill the process, so each mapping holds a read lease. Linux then makes whoever opens the file for writing wait,
and signals a thread of ours. That thread moves a private copy to the mapping's own addresses, which a running kernel
does not notice, and only then gives up the lease.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import struct
import sys
import threading
import weakref

from tilewright.runtime.memory import HUGE_PAGE

_SIGNAL = signal.SIGURG
"""A process ignores it by default, so it does no harm if it goes astray."""
_F_SETOWN_EX = 15
_F_OWNER_TID = 0
_MREMAP_MAYMOVE_FIXED = 3
_MAP_FAILED = ctypes.c_void_p(-1).value
_COPIED_AT_ONCE = 128 << 20
_PROBED_PAGES = 8

_libc = ctypes.CDLL(None, use_errno=True)


class MappedFile:
    """A file's bytes, read-only. They stay mapped for as long as this object or any view of them lives."""

    def __init__(self, descriptor: int, size: int) -> None:
        """Raises `OSError` if the file is open for writing, is not ours, or is on a file system with no leases."""
        if sys.platform != "linux":
            raise OSError("only Linux has leases")
        self.size = size
        self._address = _map(size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)
        self._lease: list[int] = []
        """The descriptor that holds the lease, until the bytes are private."""
        weakref.finalize(self, _unmap, self._address, size, self._lease).atexit = False
        _advise_huge_pages(self._address, size)
        with _watcher.lock:
            self._lease.append(_watcher.lease(descriptor))
            _watcher.mappings.add(self)

    def view(self) -> memoryview:
        buffer = (ctypes.c_ubyte * self.size).from_address(self._address)
        buffer.mapping = self  # type: ignore[attr-defined]
        return memoryview(buffer).cast("B").toreadonly()

    def has_huge_pages(self) -> bool:
        """Whether most of a few sampled pages are huge: reading the first byte of one then maps its last byte too."""
        first = self._address + -self._address % HUGE_PAGE
        count = (self._address + self.size - first) // HUGE_PAGE
        starts = {first + count * number // _PROBED_PAGES * HUGE_PAGE for number in range(min(count, _PROBED_PAGES))}
        huge = 0
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as pages:
            for start in starts:
                ctypes.string_at(start, 1)
                entry = os.pread(pages.fileno(), 8, ((start + HUGE_PAGE) // mmap.PAGESIZE - 1) * 8)
                huge += int.from_bytes(entry, sys.byteorder) >> 63
        return 2 * huge > len(starts)

    def give_way_to_writer(self) -> None:
        """If somebody is waiting to write to the file, copy it and let them."""
        if self._lease and fcntl.fcntl(self._lease[0], fcntl.F_GETLEASE) != fcntl.F_RDLCK:
            self._make_private()
            descriptor = self._lease.pop()
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            os.close(descriptor)

    def renew_lease(self) -> None:
        """Take a lease for a forked child, since the parent gives up the inherited one without waiting for it."""
        if self._lease:
            inherited = self._lease.pop()
            try:
                self._lease.append(_watcher.lease(inherited))
            except OSError:
                self._make_private()
            finally:
                os.close(inherited)

    def _make_private(self) -> None:
        for start in range(self._address, self._address + self.size, _COPIED_AT_ONCE):
            size = min(_COPIED_AT_ONCE, self._address + self.size - start)
            copy = _map(size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
            _advise_huge_pages(copy, size)
            ctypes.memmove(copy, start, size)
            length = ctypes.c_size_t(size)
            _call("mremap", ctypes.c_void_p(copy), length, length, _MREMAP_MAYMOVE_FIXED, ctypes.c_void_p(start))


class _Watcher:
    """The thread that is signalled when a lease is about to be broken. It starts with the first lease."""

    def __init__(self) -> None:
        self.mappings: weakref.WeakSet[MappedFile] = weakref.WeakSet()
        self.lock = threading.RLock()
        self._thread: threading.Thread | None = None

    def lease(self, descriptor: int) -> int:
        """Open a file again, and return a descriptor that holds a lease on it."""
        owner = struct.pack("ii", _F_OWNER_TID, self._thread_id())
        leased = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.fcntl(leased, fcntl.F_SETSIG, _SIGNAL)
            fcntl.fcntl(leased, _F_SETOWN_EX, owner)
            fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BaseException:
            os.close(leased)
            raise
        return leased

    def restart_in_child(self) -> None:
        self._thread = None
        try:
            for mapping in list(self.mappings):
                mapping.renew_lease()
        finally:
            self.lock.release()

    def _thread_id(self) -> int | None:
        if self._thread is None:
            thread = threading.Thread(target=self._watch, name="tilewright leases", daemon=True)
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [_SIGNAL])  # The new thread inherits this.
            try:
                thread.start()
            except RuntimeError as problem:
                raise OSError(str(problem)) from None
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._thread = thread
        return self._thread.native_id

    def _watch(self) -> None:
        while True:
            signal.sigwait([_SIGNAL])
            self._give_way()

    def _give_way(self) -> None:
        with self.lock:
            for mapping in list(self.mappings):
                with contextlib.suppress(OSError):  # With no memory for a copy, the lease is kept until it expires.
                    mapping.give_way_to_writer()


def _call(function: str, *arguments: object) -> int:
    """Call a function of the C library that returns an address."""
    call = _libc[function]
    call.restype = ctypes.c_void_p
    address: int = call(*arguments)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def _map(size: int, protection: int, flags: int, descriptor: int) -> int:
    return _call("mmap", None, ctypes.c_size_t(size), protection, flags, descriptor, ctypes.c_long(0))


def _advise_huge_pages(address: int, size: int) -> None:
    _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def _unmap(address: int, size: int, lease: list[int]) -> None:
    _libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(size))
    for descriptor in lease:
        os.close(descriptor)


_watcher = _Watcher()
os.register_at_fork(
    before=_watcher.lock.acquire, after_in_parent=_watcher.lock.release, after_in_child=_watcher.restart_in_child
)
