"""Runs an artifact on this CPU. Once its memory is in place, a run is one native call with the GIL released."""

from __future__ import annotations

import ctypes
import mmap
import time
from collections.abc import Callable, Sequence

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime import abi, memory
from tilewright.runtime.abi import Context, FrameLayout
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.frame import RunFrame, first_arena_bytes
from tilewright.runtime.jit import Library
from tilewright.runtime.model import Executable, KernelTime, Outputs
from tilewright.runtime.plan import Plan
from tilewright.runtime.pool import POOL
from tilewright.runtime.sizes import Sizes
from tilewright.runtime.spares import Reusable, Spares
from tilewright.target import host

_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64)
"""Its pointer is left undeclared, since ctypes would take time to check it."""
_CLOCK = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0
_PURPOSE = "the model's intermediate tensors"
# Plain integers index a ctypes array several times as fast as the members of an enum.
_RESUME = int(Context.RESUME)
_USED_BYTES = int(Context.USED_BYTES)


class _NativeFrame(RunFrame, Reusable):
    """A frame and the memory that it points to, which later runs use again. Concurrent runs each have their own."""

    def __init__(self, plan: Plan, layout: FrameLayout, entry: Callable[..., int]) -> None:
        RunFrame.__init__(self, plan, layout, (ctypes.c_int64 * layout.length)())
        Reusable.__init__(self)
        self._entry = entry
        self._blocks: dict[int, Array] = {}
        """The memory of the arena and of the Plan's own buffers, by address."""
        self.noted_size = -1
        """The size that `Spares` last heard of."""
        self.ready_for: object = None

    def advance(self) -> int:
        return self._entry(self.slots)

    def reallocate(self, old: int, size: int, kept: int) -> int:
        previous = self._blocks.pop(old, None)
        self.size = sum(block.size for block in self._blocks.values())
        if not kept:
            previous = None  # It goes first, so that the two need not fit together.
        if self.size + size > host.memory_bytes():
            raise Error(host.too_large(self.size + size, _PURPOSE))
        block = memory.allocate(size, _PURPOSE)
        if previous is not None:
            block[:kept] = previous[:kept]
        self._blocks[memory.address(block)] = block
        self.size += size
        return memory.address(block)

    def place_output(self, array: Array) -> int:
        return memory.address(array)


class Resident(Executable):
    """Runs a model some of whose inputs are the same arrays in every run. Its own runs take only the others.

    The Plan checks the sizes and asks for its memory, so Python works out neither for sizes that it has not seen.
    """

    def __init__(self, whole: NativeExecutable, arrays: Sequence[Array | None]) -> None:
        """`arrays` has an entry for each input, which is None for those that runs give."""
        self._whole = whole
        self._arrays = arrays
        self._addresses = [*map(memory.address, arrays)]
        self._given = [position for position, array in enumerate(arrays) if array is None]

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs, times: int = 0) -> None:
        addresses = self._addresses.copy()
        for position, array in zip(self._given, inputs, strict=True):
            addresses[position] = memory.address(array)
        self._whole.run_at(addresses, sizes, outputs, 0, times)

    def profile(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> list[KernelTime]:
        return self._whole.times_of(lambda times: self.run(inputs, sizes, outputs, times))


class NativeExecutable(Executable):
    def __init__(self, artifact: Artifact, device: str | None) -> None:
        self._artifact = artifact
        self._library = Library(code for name, code in artifact.code.items() if name != abi.POOL_OBJECT)
        self._entry = _ENTRY_TYPE(self._library.address(abi.ENTRY))
        self._layout = FrameLayout(artifact.plan)
        self._zeros = memory.allocate(2 * abi.ZEROS_REACH, "padding")
        self._zeros[:: mmap.PAGESIZE].sum()  # A masked load does not map a page, and is very slow on an unmapped one.
        addresses = [memory.address(artifact.weights.at(offset)) for offset in artifact.plan.weight_offsets()]
        self._weights = (ctypes.c_int64 * len(addresses))(*addresses)
        self._spares = Spares()

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs, times: int = 0) -> None:
        """`times` is the address for `Context.TIMES`."""
        if sizes.notes is None:
            needed = first_arena_bytes(self._artifact.plan, sizes, self._artifact.threads)
            if needed > host.memory_bytes():
                raise Error(host.too_large(needed, _PURPOSE))
            sizes.notes = needed
        self.run_at([*map(memory.address, inputs)], sizes, outputs, sizes.notes, times)

    def run_at(self, addresses: list[int], sizes: Sizes, outputs: Outputs, arena_bytes: int, times: int) -> None:
        """Run on the inputs at these addresses, in a frame that has at least `arena_bytes` or is new."""
        artifact = self._artifact
        if POOL.threads < artifact.threads:
            POOL.grow(artifact.threads, artifact.code[abi.POOL_OBJECT])
        frame = self._spares.take(arena_bytes) or _NativeFrame(artifact.plan, self._layout, self._entry)
        slots = frame.slots
        try:
            if frame.ready_for != (wanted := (sizes, POOL.address, times)):
                self._prepare(frame, sizes, times)
                frame.ready_for = wanted
            slots[self._layout.callers] = [*addresses, *map(memory.address, outputs(sizes))]
            slots[_RESUME] = 0
            if outcome := self._entry(slots):
                frame.finish(outcome, sizes, outputs)
        finally:
            if frame.size != frame.noted_size:
                frame.noted_size = frame.size
                self._spares.note(frame)
            self._spares.give(frame, slots[_USED_BYTES])

    def profile(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> list[KernelTime]:
        return self.times_of(lambda times: self.run(inputs, sizes, outputs, times))

    def times_of(self, run: Callable[[int], None]) -> list[KernelTime]:
        """The clock is read between the kernels of one native call, so caches and threads are as in any run."""
        launches = self._artifact.plan.launches
        times = (ctypes.c_int64 * (1 + 2 * len(launches)))()
        run(ctypes.addressof(times))
        totals = zip(launches, times[1::2], times[2::2], strict=True)
        return [KernelTime(x.label, x.kernel, nanoseconds / 1e9) for x, nanoseconds, calls in totals if calls]

    def _prepare(self, frame: _NativeFrame, sizes: Sizes, times: int) -> None:
        """Fill the slots that stay the same for every run of these sizes."""
        frame.ready_for = None
        slots = frame.slots
        slots[Context.THREADS] = self._artifact.threads
        slots[Context.POOL] = POOL.address
        slots[Context.PARALLEL] = POOL.parallel
        slots[Context.ZEROS] = memory.address(self._zeros) + abi.ZEROS_REACH
        slots[Context.TIMES] = times
        slots[Context.CLOCK] = _CLOCK
        slots[Context.CLOCK_ID] = time.CLOCK_MONOTONIC
        slots[self._layout.weights] = ctypes.addressof(self._weights)
        for dim, value in sizes.values.items():
            slots[self._layout.dims[dim]] = value
