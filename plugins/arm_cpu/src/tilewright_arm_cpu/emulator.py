"""`device="emulated"`: the same machine code, linked into a program that needs no C library, and run by qemu.

Each phase of a run is one process. It maps a file that holds all its memory, and makes the system calls listed at the
file's start; those put a page that cannot be touched on either side of each of the caller's arrays. It has one thread,
which takes the threads' parts in turn.
"""

import mmap
import shutil
import signal
import string
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright import Error
from tilewright.plugin.native import ENTRY, ZEROS_REACH, Context
from tilewright.plugin.runtime import Array, Artifact, Outputs, Sizes, memory_bytes

_BASE, _PAGE, _HEADER = 0x5000_0000, 1 << 16, 1 << 20
_READ_WRITE, _SHARED_FIXED = 3, 0x11
_CALL_SLOTS = 8
"""The header's 8-byte slots hold the phase, its five arguments, its result and the number of system calls."""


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
@phases = constant [$phase_count x ptr] [$phases]
$declarations

define void @in_turn(ptr %pool, ptr %task, ptr %closure, i64 %count, i64 %threads) nounwind {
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
  %count.at = getelementptr i64, ptr %header, i64 7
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
  $loads
  %phase.at = getelementptr ptr, ptr @phases, i64 %slot0
  %phase = load ptr, ptr %phase.at
  %parallel.at = getelementptr i64, ptr %slot5, i64 $PARALLEL
  store ptr @in_turn, ptr %parallel.at
  %result = call i64 %phase(ptr %slot1, ptr %slot2, ptr %slot3, ptr %slot4, ptr %slot5)
  %result.at = getelementptr i64, ptr %header, i64 6
  store i64 %result, ptr %result.at
  call ptr @system_call(ptr @exit)
  unreachable
}
""")


def tools(family: str) -> tuple[str, str]:
    """The paths of qemu and of the linker."""
    qemu, linker = shutil.which(f"qemu-{family}") or shutil.which(f"qemu-{family}-static"), shutil.which("ld.lld")
    if qemu is None or linker is None:
        missing = " and ".join(name for name, path in ((f"qemu-{family}", qemu), ("ld.lld", linker)) if path is None)
        raise Error(f"the stand-in needs {missing} on the PATH; apt-get install qemu-user lld")
    return qemu, linker


def emit_driver(family: str, phases: int) -> str:
    system, entries = _SYSTEMS[family], [f"@{ENTRY}{n}" for n in range(phases)]
    loads = (
        f"%at{n} = getelementptr i64, ptr %header, i64 {n}\n  %slot{n} = load {'ptr' if n else 'i64'}, ptr %at{n}"
        for n in range(6)
    )
    return _DRIVER.substitute(
        system.calls,
        word=system.word,
        count=len(system.stub.split()),
        stub=", ".join(f"i32 u0x{word}" for word in system.stub.split()),
        phase_count=phases,
        phases=", ".join(f"ptr {entry}" for entry in entries),
        declarations="\n".join(f"declare i64 {entry}(ptr, ptr, ptr, ptr, ptr)" for entry in entries),
        loads="\n  ".join(loads),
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


class _Memory:
    """The file that the program maps, laid out a region at a time."""

    def __init__(self, system: _System) -> None:
        self.system, self.size = system, _HEADER
        self.contents: dict[int, Array] = {}
        self.fences: list[int] = []

    def add(self, size: int, contents: Array | None = None, *, is_fenced: bool = False) -> int:
        """Returns the region's address. A fenced one ends just where its second fence starts."""
        room = -(-size // _PAGE) * _PAGE
        start = self.size + (_PAGE + room - size if is_fenced else 0)
        self.fences += [self.size, self.size + _PAGE + room] if is_fenced else []
        self.size += room + 2 * _PAGE * is_fenced
        if self.size > min(self.system.room, memory_bytes()):
            raise Error(f"the stand-in cannot allocate {self.size >> 20:,} MB for the run; use smaller inputs")
        if contents is not None and contents.size:
            self.contents[start] = contents.reshape(-1).view(np.uint8)
        return _BASE + start

    def slots(self, values: Sequence[int]) -> int:
        return self.add(8 * len(values), np.array(values, "<i8"))

    def header(self, phase: int, arguments: Sequence[int]) -> Array:
        calls = [[_BASE, self.size, _READ_WRITE, _SHARED_FIXED, 0, 0, self.system.calls["mmap"]]]
        fences = self.fences[: _HEADER // (8 * _CALL_SLOTS) - 2]
        calls += [[_BASE + start, _PAGE, 0, 0, 0, 0, self.system.calls["mprotect"]] for start in fences]
        table = np.zeros((len(calls), 8 * _CALL_SLOTS), np.uint8)
        words = np.array(calls, "<u8" if self.system.word == "i64" else "<u4").view(np.uint8)
        table[:, : words.shape[1]] = words
        return np.concatenate([np.array([phase, *arguments, -1, len(calls)], "<i8").view(np.uint8), table.ravel()])


class EmulatedExecutable:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._family, self._processor = artifact.code["stand-in"].decode().split()
        self._qemu = tools(self._family)[0]
        self.device = _Device(f"{Path(self._qemu).name} as {self._processor}")

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        artifact, kept = self._artifact, np.zeros(0, np.uint8)
        counts = [0] * len(artifact.plan.signature.dims)
        for number, phase in enumerate(artifact.plan.phases):
            if number:
                sizes = sizes.counted(counts[len(sizes.values)])
            counts[: len(sizes.values)] = sizes.values.values()
            memory, arrays = _Memory(_SYSTEMS[self._family]), [*inputs, *outputs(sizes)]
            places = [0 if x is None else memory.add(x.nbytes, x, is_fenced=True) for x in arrays]
            shared, each = sizes[phase.arena_bytes], sizes[phase.worker_bytes]
            arena, zeros = memory.add(shared + artifact.threads * each, kept), memory.add(2 * ZEROS_REACH)
            context = memory.slots([0, artifact.threads, 0, 0, arena + shared, each, zeros + ZEROS_REACH, 0])
            block = memory.add(artifact.weights.size, artifact.weights.joined())
            weights = memory.slots([block + offset for offset in artifact.plan.weight_offsets()])
            counts_at = memory.slots(counts)
            header = memory.header(number, [memory.slots(places), counts_at, weights, arena, context])
            data = self._execute(memory, header)

            def read(address: int, size: int, data: Array = data) -> Array:
                return data[address - _BASE :][:size]

            if failed := int(data[:56].view("<i8")[6]):
                step = phase.steps[failed - 1]
                raise Error(f"{step.label}: {step.sites[int(read(context, 8).view('<i8')[0]) - 1]}")
            for array, place in list(zip(arrays, places, strict=True))[len(inputs) :]:
                if array is not None and array.size:
                    array.reshape(-1).view(np.uint8)[:] = read(place, array.nbytes)
            counts, kept = read(counts_at, 8 * len(counts)).view("<i8").tolist(), read(arena, shared)

    def _execute(self, memory: _Memory, header: Array) -> Array:
        try:
            with tempfile.TemporaryDirectory() as folder, Path(folder, "memory").open("w+b") as file:
                (program := Path(folder, "program")).write_bytes(self._artifact.code["program"])
                program.chmod(0o700)
                file.truncate(memory.size)
                for start, contents in {0: header, **memory.contents}.items():
                    file.seek(start)
                    file.write(contents.data)
                file.flush()
                command = [self._qemu, "-cpu", self._processor, str(program)]
                done = subprocess.run(command, stdin=file, cwd=folder, capture_output=True, text=True, errors="replace")
                data = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        except OSError as problem:
            raise Error(f"the stand-in cannot run: {problem}; set TMPDIR to a folder with room") from None
        if done.returncode:
            how = signal.strsignal(-done.returncode) if done.returncode < 0 else done.stderr.strip()[:2000]
            raise Error(f"{self.device.name} stopped: {how}; it must be qemu 7.2 or later")
        return data


class _Device(NamedTuple):
    name: str
