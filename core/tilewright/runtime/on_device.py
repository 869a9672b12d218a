"""Runs a Plan on a `Device`. Weights go there once, and a run copies only its inputs, its outputs and what steers it.

The rest of its memory is kept between runs as `spares` says. Launches are worked out once for each set of sizes.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.index import ZERO, Dim
from tilewright.ir.kernel import NARROW_LIMIT
from tilewright.ir.tensor import Array
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.defaults import with_defaults
from tilewright.runtime.device import Device, DeviceArray, DeviceMemory, KernelCall, Request
from tilewright.runtime.failures import Failures
from tilewright.runtime.model import Executable, KernelTime, Outputs
from tilewright.runtime.plan import ARENA, SIZE_LIMIT, WEIGHTS, Launch, Phase, Place, Plan, Reserve, RunPart, Swap
from tilewright.runtime.sizes import Sizes
from tilewright.runtime.spares import Reusable, Spares, room_to_grow
from tilewright.runtime.walker import Walker, as_bytes, swap_entries

_MOST_RECORDINGS = 32
"""How many recordings are kept for each phase."""
_PURPOSE = "a run's tensors"
_kept_arrays = itertools.count(1)
"""Numbers the arrays of states. A device need not show addresses, so each gets a negative one of its own."""


def _key(place: Place) -> Hashable:
    """Return what tells one allocation from another. Each weight and each slot of the arena is one of its own."""
    return (place.buffer, place.offset, place.texture) if place.buffer in (WEIGHTS, ARENA) else place.buffer


@dataclass(frozen=True)
class _PhaseNeeds:
    """What a phase depends on, whatever the sizes are."""

    dims: list[Dim]
    buffers: list[str]
    """The buffers that it uses, other than the weights and the arena."""
    places: list[Place]
    """Its places in those buffers, and in the slots of the arena that no earlier phase has filled."""
    can_fail: bool


@dataclass(frozen=True, eq=False)
class _Recording:
    """A phase's launches, for one set of sizes and one set of memories."""

    launches: list[Launch]
    calls: list[KernelCall]
    play: Callable[[], None]
    needs: dict[Hashable, int]
    """How many bytes of each allocation it uses."""


class _DeviceWorkspace(Reusable):
    """The memory of a run's tensors, and the recordings that refer to it."""

    def __init__(self) -> None:
        super().__init__()
        self.memory: dict[Hashable, DeviceMemory] = {}
        self.capacity: dict[Hashable, int] = {}
        self.recordings: dict[Phase, dict[Hashable, _Recording]] = {}

    def clear(self) -> None:
        self.memory.clear()
        self.capacity.clear()
        self.recordings.clear()
        self.size = 0


class DeviceExecutable(Executable):
    def __init__(self, artifact: Artifact, device: Device | Any) -> None:
        """`device` may be any object that has the methods of a `Device`."""
        self.device: Device = with_defaults(device, Device)
        self.plan = artifact.plan
        self.failures = Failures(self.plan)
        self.needs = _needs_of(self.plan)
        self.spares = Spares()
        self._lock = threading.Lock()
        self._process = os.getpid()

        places = (place for launch in self.plan.launches for place in launch.arguments)
        # Weights that differ only in how many zeros they end with share an offset, so the longest must come last.
        by_size = sorted((place for place in places if place.buffer == WEIGHTS), key=lambda place: place.bytes.const)
        weights = {_key(place): place for place in by_size}
        requests = [Request(place.bytes.const, place.texture) for place in weights.values()]
        *memories, self.status = self.device.allocate([*requests, Request(4)], "the weights")
        self.weights = dict(zip(weights, memories, strict=True))
        for key, place in weights.items():
            if place.bytes.const:
                self.device.upload(self.weights[key], artifact.weights.at(place.offset.const)[: place.bytes.const])
        self.is_status_clear = False

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        self._run(inputs, sizes, outputs, lambda recording: recording.play())

    def profile(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> list[KernelTime]:
        totals: dict[Launch, float] = {}

        def play(recording: _Recording) -> None:
            for launch, seconds in zip(recording.launches, self.device.time(recording.calls), strict=True):
                totals[launch] = totals.get(launch, 0) + seconds

        self._run(inputs, sizes, outputs, play)
        return [KernelTime(x.label, x.kernel, totals[x]) for x in self.plan.launches if x in totals]

    def keep(self, array: Array) -> DeviceArray:
        self._require_own_process()
        with self._lock:
            (memory,) = self.device.allocate([Request(array.nbytes)], "a state")
            if array.size:
                self.device.upload(memory, array)
        return DeviceArray(None, array.shape, array.dtype, -next(_kept_arrays) * SIZE_LIMIT, memory)

    def fetch(self, kept: DeviceArray) -> Array:
        self._require_own_process()
        array = np.empty(kept.shape, kept.dtype)
        if array.size:
            with self._lock:
                self.device.download(kept.memory, array)
        return array

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise Error("a GPU cannot be used in a forked child; start processes by 'spawn', and compile in each")

    def _run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs, play: Callable[[_Recording], None]) -> None:
        self._require_own_process()
        with self._lock:
            space = self.spares.take(0) or _DeviceWorkspace()
            walker = _DeviceWalker(self, space, sizes, outputs, play)
            try:
                walker.run(inputs)
            except Error:  # A driver may find only at a launch that it has no room. The next run must not ask as much.
                space.clear()
                raise
            finally:
                self.spares.give(space, sum(walker.used.values()))


def _needs_of(plan: Plan) -> dict[Phase, _PhaseNeeds]:
    needs = {}
    filled: set[Hashable] = set()
    for phase in plan.phases:
        if phase.kept_bytes is ZERO:
            filled.clear()
        places = [place for launch in phase.steps for place in launch.arguments if place.buffer != WEIGHTS]
        needs[phase] = _PhaseNeeds(
            dims=list({used for launch in phase.steps for used in launch.uses if isinstance(used, Dim)}),
            buffers=list(dict.fromkeys(place.buffer for place in places if place.buffer != ARENA)),
            places=list(dict.fromkeys(place for place in places if _key(place) not in filled)),
            can_fail=any(launch.sites for launch in phase.steps),
        )
        filled.update(_key(place) for place in places if place.buffer == ARENA)
    return needs


class _DeviceWalker(Walker):
    def __init__(
        self,
        executable: DeviceExecutable,
        space: _DeviceWorkspace,
        sizes: Sizes,
        outputs: Outputs,
        play: Callable[[_Recording], None],
    ) -> None:
        super().__init__(executable.failures, sizes)
        self._executable = executable
        self._device = executable.device
        self._plan = executable.plan
        self._space = space
        self._outputs = outputs
        self._play = play
        self._arrays: dict[str, Any] = {}
        """The caller's inputs and outputs, by buffer."""
        self._in_place: dict[str, DeviceArray] = {}
        """Those of the caller's arrays that kernels can use where they are."""
        self._to_upload: dict[str, Any] = {}
        """The inputs that no phase has needed yet."""
        self._has_waited = False
        self.used: dict[Hashable, int] = {}
        """The most bytes of each allocation that this run has used."""

    def run(self, inputs: Sequence[Array]) -> None:
        plan = self._plan
        for buffer, array in zip(plan.input_buffers, inputs, strict=True):
            self._take(buffer, array)
            if buffer not in self._in_place:
                self._to_upload[buffer] = array
        self.follow(plan.body)
        updated = (buffer for buffer, position in plan.input_buffers.items() if position in plan.updated_inputs)
        for buffer in (*plan.output_buffers, *updated):
            if buffer in self.appended:
                as_bytes(self._arrays[buffer])[:] = self.read(buffer, self._arrays[buffer].nbytes)
            elif self._arrays[buffer].size and buffer not in self._in_place and buffer not in self._to_upload:
                self._device.download(self._space.memory[buffer], self._arrays[buffer])
        if self._has_waited:
            self._device.wait()

    def _take(self, buffer: str, array: Any) -> None:
        """Note one of the caller's arrays."""
        self._arrays[buffer] = array
        if isinstance(array, DeviceArray):
            if array.memory is not None:
                self._in_place[buffer] = array
            if array.value is not None and not self._has_waited:  # Whatever makes a caller's array may still run.
                self._device.wait()
                self._has_waited = True

    def reserve(self, statement: Reserve) -> None:
        """A phase allocates its own buffers on the device, so only an output has anything to do."""
        position = self._plan.output_buffers.get(statement.buffer)
        if position is not None:
            self._take(statement.buffer, self._outputs(self.sizes)[position])

    def swap(self, statement: Swap) -> None:
        swap_entries(self._space.memory, statement.first, statement.second)
        swap_entries(self._space.capacity, statement.first, statement.second)

    def read_computed(self, buffer: str, size: int) -> Array:
        if isinstance(self._to_upload.get(buffer), np.ndarray):
            return as_bytes(self._to_upload[buffer])[:size]
        data = np.empty(size, np.uint8)
        if size:
            if buffer in self._to_upload:
                self._make_room({buffer: Request(self._to_upload[buffer].nbytes)})
                self._upload(buffer)
            self._device.download(self._memory(buffer), data)
        return data

    def compute(self, statement: Phase | RunPart) -> None:
        assert isinstance(statement, Phase)
        executable = self._executable
        needs = executable.needs[statement]
        recording = self._recording(statement, needs)
        for key, size in recording.needs.items():
            if size > self.used.get(key, -1):
                self.used[key] = size
        for buffer in needs.buffers:
            self._upload(buffer)
        if needs.can_fail:
            if not executable.is_status_clear:
                self._device.upload(executable.status, np.zeros(1, np.int32))
            executable.is_status_clear = False
        self._play(recording)
        if needs.can_fail:
            status = np.empty(1, np.int32)
            self._device.download(executable.status, status)
            if status[0]:
                raise self.failures.error(int(status[0]), self.sizes)
            executable.is_status_clear = True

    def _upload(self, buffer: str) -> None:
        """Send a buffer's contents to the device, if they are waiting on the host."""
        if buffer in self.appended:
            self._to_upload[buffer] = np.frombuffer(self.appended.pop(buffer), np.uint8)
        array = self._to_upload.pop(buffer, None)
        if array is not None and array.size:
            self._device.upload(self._space.memory[buffer], array)

    def _memory(self, key: Any) -> DeviceMemory:
        if key in self._in_place:
            return self._in_place[key].memory
        return self._executable.weights[key] if key in self._executable.weights else self._space.memory[key]

    def _recording(self, phase: Phase, needs: _PhaseNeeds) -> _Recording:
        def identity() -> Hashable:
            places = [
                self._in_place[buffer].address if buffer in self._in_place else id(self._space.memory.get(buffer))
                for buffer in needs.buffers
            ]
            return *[self.sizes[dim.index] for dim in needs.dims], *places

        key = identity()
        recording = self._space.recordings.get(phase, {}).pop(key, None)
        if recording is None:
            recording = self._record(phase, needs)
            key = identity()  # The memories may be new.
        recent = self._space.recordings.setdefault(phase, {})
        if len(recent) >= _MOST_RECORDINGS:
            del recent[next(iter(recent))]
        recent[key] = recording
        return recording

    def _record(self, phase: Phase, needs: _PhaseNeeds) -> _Recording:
        requests: dict[Hashable, Request] = {}
        for place in needs.places:
            key = _key(place)
            size = max(self.sizes[place.bytes], 0)
            if key not in self._in_place and (key not in requests or size > requests[key].bytes):
                requests[key] = Request(size, place.texture)
        self._make_room(requests)
        calls = {launch: call for launch in phase.steps if (call := self._call(launch)) is not None}
        play = self._device.record([*calls.values()])
        return _Recording([*calls], [*calls.values()], play, {key: x.bytes for key, x in requests.items()})

    def _make_room(self, requests: dict[Hashable, Request]) -> None:
        """Replace the allocations that are too small.

        A device may make one block of those that it is given together, which is freed only when all are. So if one of
        the arena's slots or the caller's arrays is replaced, then so is each that holds nothing yet.
        """
        capacity = self._space.capacity
        short = [key for key, request in requests.items() if request.bytes > capacity.get(key, -1)]
        together = {key: request for key, request in requests.items() if self._is_replaced_with_arena(key)}
        if any(key in together for key in short):
            self._replace(together)
        for key in short:
            if key not in together:
                self._replace({key: requests[key]})

    def _is_replaced_with_arena(self, key: Hashable) -> bool:
        is_unwritten_output = key in self._plan.output_buffers and key not in self.used
        return isinstance(key, tuple) or key in self._to_upload or is_unwritten_output

    def _replace(self, requests: dict[Hashable, Request]) -> None:
        space = self._space
        space.recordings.clear()
        wanted = {}
        for key, request in requests.items():
            space.memory.pop(key, None)  # The old memory goes first, so that the two need not fit together.
            old_size = space.capacity.pop(key, 0)
            is_growing = key in self.used and request.bytes > old_size and request.texture is None
            size = room_to_grow(request.bytes) if is_growing else max(request.bytes, old_size)
            wanted[key] = Request(size, request.texture)
        space.memory.update(zip(wanted, self._device.allocate([*wanted.values()], _PURPOSE), strict=True))
        space.capacity.update({key: request.bytes for key, request in wanted.items()})
        space.size = sum(space.capacity.values())
        self._executable.spares.note(space)

    def _call(self, launch: Launch) -> KernelCall | None:
        """Return None if the grid is empty."""
        sizes = self.sizes
        grid = launch.grid
        assert grid is not None
        blocks = tuple(sizes[count] for count in grid.blocks)
        if min(blocks) < 1:
            return None
        if grid.reach is not None and sizes[grid.reach] >= NARROW_LIMIT:
            raise Error(f"{launch.label}: these sizes are too large for 32-bit offsets; compile for those very sizes")
        size_type = np.int64 if grid.reach is None else np.int32
        arguments = [self._memory(_key(place)) for place in launch.arguments]
        arguments += [size_type(sizes[dim]) for dim in launch.dims]
        if launch.sites:
            arguments += [self._executable.status, np.int32(self.failures.first[launch])]
        return KernelCall(launch.kernel, blocks, grid.threads, arguments)
