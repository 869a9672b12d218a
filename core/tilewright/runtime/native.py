"""Runs an artifact on this CPU. A run is one native call with the GIL released, plus one per size from data."""

import ctypes
import itertools
import mmap
import time
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime import abi, memory
from tilewright.runtime.abi import Context
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.jit import Library
from tilewright.runtime.model import KernelTime, Outputs
from tilewright.runtime.plan import Phase, Signature
from tilewright.runtime.pool import POOL
from tilewright.runtime.sizes import Sizes
from tilewright.runtime.spares import Block, Spares

_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64)
"""Its five pointers are left undeclared, since ctypes would take a microsecond to check them."""
_CLOCK = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0


class _Workspace(Block):
    """What one run writes to besides its outputs. Concurrent runs each have their own."""

    def __init__(self, signature: Signature, kind: object, size: int) -> None:
        super().__init__(kind, size)
        self.buffers = (ctypes.c_void_p * (len(signature.inputs) + len(signature.outputs)))()
        self.sizes = (ctypes.c_int64 * len(signature.dims))()
        self.context = (ctypes.c_int64 * len(Context))()
        self.arena = memory.allocate(size, "the model's intermediate tensors")
        self.arguments: tuple[object, ...] = ()
        self.ready_for: object = None


class NativeExecutable:
    def __init__(self, artifact: Artifact, device: str | None) -> None:
        self._artifact = artifact
        self._library = Library(code for name, code in artifact.code.items() if name != abi.POOL_OBJECT)
        self._phases = [
            (n, phase, _ENTRY_TYPE(self._library.address(f"{abi.ENTRY}{n}")))
            for n, phase in enumerate(artifact.plan.phases)
        ]
        self._zeros = memory.allocate(2 * abi.ZEROS_REACH, "padding")
        self._zeros[:: mmap.PAGESIZE].sum()  # A masked load does not map a page, and is very slow on an unmapped one.
        addresses = [memory.address(artifact.weights.at(offset)) for offset in artifact.plan.weight_offsets()]
        self._weights = (ctypes.c_int64 * len(addresses))(*addresses)
        self._addresses = ctypes.addressof(self._weights), self._zeros.ctypes.data + abi.ZEROS_REACH
        self._spares = Spares()
        self._kind = object()
        self._runs_per_call = 1

    def become_part(self, spares: Spares) -> None:
        """Keep memory with the other parts of a model, which counts the runs."""
        self._spares = spares
        self._runs_per_call = 0

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs, times: list[int] | None = None) -> None:
        """`times` has, for each phase, the address at which to note the clock."""
        if POOL.threads < self._artifact.threads:
            POOL.grow(self._artifact.threads, self._artifact.code[abi.POOL_OBJECT])
        space = None
        used = kept = 0
        try:
            for number, phase, entry in self._phases:
                if space is not None:
                    sizes = sizes.counted(space.sizes[len(sizes.values)])
                shared_bytes, total_bytes = sizes.notes or self._measure(phase, sizes)
                if space is None:
                    space = self._spares.take(self._kind, total_bytes) or self._new_workspace(total_bytes)
                elif space.size < total_bytes:
                    larger = self._spares.take(self._kind, total_bytes) or self._new_workspace(total_bytes)
                    larger.arena[:kept] = space.arena[:kept]
                    larger.sizes[:] = space.sizes[:]
                    space = larger
                kept = shared_bytes
                used = total_bytes if total_bytes > used else used
                was_for, space.ready_for = space.ready_for, None  # Until the status word is known to be clear.
                if was_for != (wanted := (sizes, POOL.address, times)):
                    self._prepare(space, sizes, times[number] if times else 0)
                space.buffers[:] = [*map(memory.address, inputs), *map(memory.address, outputs(sizes))]
                if failed := entry(*space.arguments):
                    step = phase.steps[failed - 1]
                    raise Error(f"{step.label}: {step.sites[space.context[Context.STATUS] - 1]}")
                space.ready_for = wanted
        finally:
            if space is not None:
                self._spares.give(space, used, self._runs_per_call)

    def profile(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> list[KernelTime]:
        """The clock is read between the kernels of one native call, so caches and threads are as in any run."""
        phases = self._artifact.plan.phases
        stamps = [(ctypes.c_int64 * 2 * (len(phase.steps) + 1))() for phase in phases]
        self.run(inputs, sizes, outputs, [*map(ctypes.addressof, stamps)])
        times = []
        for phase, noted in zip(phases, stamps, strict=True):
            specs = (ctypes.cast(stamp, ctypes.POINTER(ctypes.c_long)) for stamp in noted)
            spans = itertools.pairwise(spec[0] * 10**9 + spec[1] for spec in specs)
            times += [
                KernelTime(x.label, x.kernel, (b - a) / 1e9) for x, (a, b) in zip(phase.steps, spans, strict=True)
            ]
        return times

    def _measure(self, phase: Phase, sizes: Sizes) -> tuple[int, int]:
        """The bytes of the arena that the threads share, and those of all of it."""
        shared_bytes = sizes[phase.arena_bytes]
        sizes.notes = shared_bytes, shared_bytes + self._artifact.threads * sizes[phase.worker_bytes]
        return sizes.notes  # type: ignore[no-any-return]

    def _new_workspace(self, size: int) -> _Workspace:
        space = _Workspace(self._artifact.plan.signature, self._kind, size)
        self._spares.note(space)
        return space

    def _prepare(self, space: _Workspace, sizes: Sizes, times: int) -> None:
        """All that a phase takes but its buffers. It serves every run of the same sizes."""
        threads = self._artifact.threads
        weights, zeros = self._addresses
        shared_bytes, total_bytes = sizes.notes
        worker_bytes = (total_bytes - shared_bytes) // threads
        arena = memory.address(space.arena)
        space.sizes[: len(sizes.values)] = list(sizes.values.values())
        timing = times, _CLOCK, time.CLOCK_MONOTONIC
        space.context[:] = [0, threads, POOL.address, POOL.parallel, arena + shared_bytes, worker_bytes, zeros, *timing]
        space.arguments = space.buffers, space.sizes, ctypes.c_void_p(weights), ctypes.c_void_p(arena), space.context
