"""`device="emulated"`: the same machine code, linked into a program that needs no C library, and run by qemu.

Each call of the compiled Plan is one process. It maps a file that holds all of the run's memory, and makes the system
calls listed at the file's start; those put a page that cannot be touched on either side of each of the caller's arrays.
It has one thread, which does the threads' parts one after another.
"""

import functools
import mmap
import shutil
import signal
import string
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from tilewright import Error
from tilewright.plugin.native import ENTRY, ZEROS_REACH, Context, FrameLayout, RunFrame
from tilewright.plugin.runtime import Array, Artifact, Device, Executable, Outputs, Sizes, memory_bytes

_BASE = 0x5000_0000
_PAGE = 1 << 16
_HEADER = 1 << 20
_READ_WRITE = 3
_SHARED_FIXED = 0x11
_CALL_SLOTS = 8
"""The header starts with so many 8-byte slots, and each system call that follows has as many."""
_FRAME_SLOT, _OUTCOME_SLOT, _CALL_COUNT_SLOT = range(3)


class _System(NamedTuple):
    word: str
    calls: dict[str, int]
    room: int
    stub: str
    """Makes a system call, given an array of six arguments and its number. LLVM cannot assemble for another family."""


_SYSTEMS = {
    # ldp x2, x3, [x0, 16]; ldp x4, x5, [x0, 32]; ldr x8, [x0, 48]; ldp x0, x1, [x0]; svc 0; ret
    "aarch64": _System(
        "i64",
        {"mmap": 222, "mprotect": 226, "exit": 94},
        1 << 37,
        "a9410c02 a9421404 f9401808 a9400400 d4000001 d65f03c0",
    ),
    # push {r4-r7, lr}; ldm r0, {r0-r5, r7}; svc 0; pop {r4-r7, pc}
    "arm": _System(
        "i32", {"mmap": 192, "mprotect": 125, "exit": 248}, 0x9000_0000, "e92d40f0 e89000bf ef000000 e8bd80f0"
    ),
}

_DRIVER = string.Template("""
@system_call = constant [$count x i32] [$stub], section ".text", align 4
@map = constant [7 x $word] [
  $word $BASE, $word $HEADER, $word $READ_WRITE, $word $SHARED_FIXED, $word 0, $word 0, $word $mmap
]
@exit = constant [7 x $word] [$word 0, $word 0, $word 0, $word 0, $word 0, $word 0, $word $exit]
declare i64 @$ENTRY(ptr)

define void @one_by_one(ptr %pool, ptr %task, ptr %closure, i64 %count, i64 %threads) nounwind {
entry:
  br label %test
test:
  %n = phi i64 [0, %entry], [%next, %run]
  %more = icmp slt i64 %n, %count
  br i1 %more, label %run, label %done
run:
  %next = add i64 %n, 1
  %worker = urem i64 %n, %threads
  call void %task(ptr %closure, i64 %n, i64 %next, i64 %worker)
  br label %test
done:
  ret void
}

define void @_start() nounwind {
entry:
  %header = call ptr @system_call(ptr @map)
  %count.at = getelementptr i64, ptr %header, i64 $CALL_COUNT_SLOT
  %count = load i64, ptr %count.at
  br label %prepare
prepare:
  %n = phi i64 [1, %entry], [%next, %prepare]
  %call = getelementptr [$CALL_SLOTS x i64], ptr %header, i64 %n
  call ptr @system_call(ptr %call)
  %next = add i64 %n, 1
  %more = icmp ule i64 %next, %count
  br i1 %more, label %prepare, label %run
run:
  %frame.at = getelementptr i64, ptr %header, i64 $FRAME_SLOT
  %frame = load ptr, ptr %frame.at
  %parallel.at = getelementptr i64, ptr %frame, i64 $PARALLEL
  store ptr @one_by_one, ptr %parallel.at
  %result = call i64 @$ENTRY(ptr %frame)
  %result.at = getelementptr i64, ptr %header, i64 $OUTCOME_SLOT
  store i64 %result, ptr %result.at
  call ptr @system_call(ptr @exit)
  unreachable
}
""")


def tools(family: str) -> tuple[str, str]:
    """The paths of qemu and of the linker."""
    qemu = shutil.which(f"qemu-{family}") or shutil.which(f"qemu-{family}-static")
    linker = shutil.which("ld.lld")
    if qemu is None or linker is None:
        missing = " and ".join(name for name, path in ((f"qemu-{family}", qemu), ("ld.lld", linker)) if path is None)
        raise Error(f"the emulator needs {missing} on the PATH; apt-get install qemu-user lld")
    return qemu, linker


def emit_driver(family: str) -> str:
    system = _SYSTEMS[family]
    return _DRIVER.substitute(
        system.calls,
        word=system.word,
        count=len(system.stub.split()),
        stub=", ".join(f"i32 u0x{word}" for word in system.stub.split()),
        ENTRY=ENTRY,
        FRAME_SLOT=_FRAME_SLOT,
        OUTCOME_SLOT=_OUTCOME_SLOT,
        CALL_COUNT_SLOT=_CALL_COUNT_SLOT,
        BASE=_BASE,
        HEADER=_HEADER,
        READ_WRITE=_READ_WRITE,
        SHARED_FIXED=_SHARED_FIXED,
        CALL_SLOTS=_CALL_SLOTS,
        PARALLEL=int(Context.PARALLEL),
    )


def link(family: str, objects: Iterable[bytes]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        files = {f"{n}.o": code for n, code in enumerate(objects)}
        for name, code in files.items():
            Path(folder, name).write_bytes(code)
        Path(folder, "names").write_text("\n".join(files))
        command = [tools(family)[1], "-static", "@names", "-o", "program"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise Error(
                f"{command[0]} failed; repair it, or put another first on the PATH. Its log: {done.stderr[:2000]}"
            )
        return Path(folder, "program").read_bytes()


class _MemoryFile:
    """The file that the program maps. It is laid out a region at a time, and no region is used again."""

    def __init__(self, system: _System, file: IO[bytes]) -> None:
        self.file = file
        self._system = system
        self._size = _HEADER
        self._fences: list[int] = []

    def add(self, size: int, contents: Array | None = None, *, is_fenced: bool = False) -> int:
        """Return a new region's address. A fenced one ends just where its second fence starts."""
        room = -(-size // _PAGE) * _PAGE
        start = self._size
        if is_fenced:
            self._fences += [start, start + _PAGE + room]
            start += _PAGE + room - size
        self._size += room + 2 * _PAGE * is_fenced
        if self._size > min(self._system.room, memory_bytes()):
            raise Error(f"the emulator cannot allocate {self._size >> 20:,} MB for the run; use smaller inputs")
        self.file.truncate(self._size)
        if contents is not None:
            self.write(_BASE + start, contents)
        return _BASE + start

    def write(self, address: int, array: Array) -> None:
        self.file.seek(address - _BASE)
        self.file.write(array.reshape(-1).view(np.uint8).data)
        self.file.flush()

    def read_into(self, address: int, array: Array) -> Array:
        with mmap.mmap(self.file.fileno(), 0) as mapped:
            array.reshape(-1).view(np.uint8)[:] = np.frombuffer(mapped, np.uint8)[address - _BASE :][: array.nbytes]
        return array

    def write_header(self, frame: int) -> None:
        numbers = self._system.calls
        calls = [[_BASE, self._size, _READ_WRITE, _SHARED_FIXED, 0, 0, numbers["mmap"]]]
        fences = self._fences[: _HEADER // (8 * _CALL_SLOTS) - 2]
        calls += [[_BASE + start, _PAGE, 0, 0, 0, 0, numbers["mprotect"]] for start in fences]
        table = np.zeros((1 + len(calls), 8 * _CALL_SLOTS), np.uint8)
        words = np.array(calls, "<u8" if self._system.word == "i64" else "<u4").view(np.uint8)
        table[1:, : words.shape[1]] = words
        table[0].view("<i8")[[_FRAME_SLOT, _CALL_COUNT_SLOT]] = frame, len(calls)
        self.write(_BASE, table)


class _EmulatedFrame(RunFrame):
    """A copy of the frame is kept here, and goes to the file and back for each call."""

    def __init__(self, artifact: Artifact, memory: _MemoryFile, execute: Callable[[], None]) -> None:
        layout = FrameLayout(artifact.plan)
        super().__init__(artifact.plan, layout, np.zeros(layout.length, "<i8"))
        self._memory = memory
        self._execute = execute
        self._address = memory.add(self.slots.nbytes)
        self.written: list[tuple[int, Array]] = []
        """The caller's arrays that the run writes to, with their addresses."""
        block = memory.add(artifact.weights.size, artifact.weights.joined())
        table = np.array([block + offset for offset in artifact.plan.weight_offsets()], "<i8")
        self.slots[layout.weights] = memory.add(table.nbytes, table)
        self.slots[Context.THREADS] = artifact.threads
        self.slots[Context.ZEROS] = memory.add(2 * ZEROS_REACH) + ZEROS_REACH

    def start(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        addresses = [self._memory.add(array.nbytes, array, is_fenced=True) for array in inputs]
        self.written += [(addresses[position], inputs[position]) for position in self.plan.updated_inputs]
        addresses += [0 if array is None else self.place_output(array) for array in outputs(sizes)]
        self.slots[self.layout.callers] = addresses
        for dim, value in sizes.values.items():
            self.slots[self.layout.dims[dim]] = value
        self.reserve_first_arena(sizes)

    def advance(self) -> int:
        self._memory.write(self._address, self.slots)
        self._memory.write_header(self._address)
        self._execute()
        self._memory.read_into(self._address, self.slots)
        return int(self._memory.read_into(_BASE + 8 * _OUTCOME_SLOT, np.empty(1, "<i8"))[0])

    def reallocate(self, old: int, size: int, kept: int) -> int:
        return self._memory.add(size, self._memory.read_into(old, np.empty(kept, np.uint8)) if kept else None)

    def place_output(self, array: Array) -> int:
        self.written.append((self._memory.add(array.nbytes, array, is_fenced=True), array))
        return self.written[-1][0]


class EmulatedExecutable(Executable):
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._family, self._processor = artifact.code["stand-in"].decode().split()
        self._qemu = tools(self._family)[0]
        self._name = f"{Path(self._qemu).name} as {self._processor}"
        self.device = Device()
        self.device.name = self._name

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        try:
            with tempfile.TemporaryDirectory() as folder, Path(folder, "memory").open("w+b") as file:
                program = Path(folder, "program")
                program.write_bytes(self._artifact.code["program"])
                program.chmod(0o700)
                memory = _MemoryFile(_SYSTEMS[self._family], file)
                frame = _EmulatedFrame(self._artifact, memory, functools.partial(self._execute, program, file))
                frame.start(inputs, sizes, outputs)
                frame.finish(frame.advance(), sizes, outputs)
                for address, array in frame.written:
                    memory.read_into(address, array)
        except OSError as problem:
            raise Error(f"the emulator cannot run: {problem}; set TMPDIR to a folder with room") from None

    def _execute(self, program: Path, memory: IO[bytes]) -> None:
        command = [self._qemu, "-cpu", self._processor, str(program)]
        done = subprocess.run(
            command, stdin=memory, cwd=program.parent, capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            how = signal.strsignal(-done.returncode) if done.returncode < 0 else done.stderr.strip()[:2000]
            raise Error(f"{self._name} stopped: {how}; it must be qemu 7.2 or later")
