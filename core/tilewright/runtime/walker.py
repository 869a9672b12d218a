"""Runs a Plan on a `Device`. Weights go there once, and a run copies only its inputs and outputs.

The rest of its memory is kept between runs as `spares` says. Launches are worked out once for each set of sizes.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.index import as_index
from tilewright.ir.kernel import NARROW_LIMIT
from tilewright.ir.tensor import Array
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.device import Device, DeviceArray, KernelCall, Memory, Request
from tilewright.runtime.model import KernelTime, Outputs
from tilewright.runtime.plan import Launch, Place, Space
from tilewright.runtime.sizes import Sizes
from tilewright.runtime.spares import Block, Spares

_MOST_RECORDINGS = 32


@dataclass(frozen=True)
class _Recording:
    steps: list[Launch]
    calls: list[KernelCall]
    play: Callable[[], None]
    bytes: int
    """How much memory the phase needs, besides that of the phases before it."""


class _Workspace(Block):
    """The memory of a run's tensors, and the recordings that refer to it."""

    def __init__(self, kind: object) -> None:
        super().__init__(kind, 0)
        self.memory: dict[Hashable, Memory] = {}
        self.capacity: dict[Hashable, int] = {}
        self.recordings: dict[Hashable, _Recording] = {}
        self.used = 0
        """The bytes that the current run has needed so far."""

    def caller(self, position: int) -> Memory:
        return self.memory.get((Space.CALLER, as_index(position), None))

    def clear(self) -> None:
        self.memory.clear()
        self.capacity.clear()
        self.recordings.clear()
        self.size = 0


def _key(place: Place) -> Hashable:
    return place.space, place.position, place.texture


class DeviceExecutable:
    def __init__(self, artifact: Artifact, device: Device) -> None:
        self.device, self._plan = device, artifact.plan
        self._lock = threading.RLock()  # A part of a Plan allocates its outputs on this device in the middle of a run.
        self._process = os.getpid()
        self._spares = Spares()
        self._kind = object()
        self._runs_per_call = 1
        self._sites = [
            f"{step.label}: {site}" for phase in self._plan.phases for step in phase.steps for site in step.sites
        ]

        first_phase: dict[Hashable, int] = {}
        self._places: list[list[Place]] = [[] for _ in self._plan.phases]
        """Those whose memory each phase is the first to use."""
        weights: dict[Hashable, Place] = {}
        for number, phase in enumerate(self._plan.phases):
            for place in (place for step in phase.steps for place in step.arguments):
                if place.space is Space.WEIGHTS:
                    weights[_key(place)] = place
                elif first_phase.setdefault(_key(place), number) == number:
                    self._places[number].append(place)
        callers = ({p.position.const for p in places if p.space is Space.CALLER} for places in self._places)
        self._uploads = [{n for n in used if n < len(self._plan.signature.inputs)} for used in callers]
        self.shares = artifact.uploaded is not None and getattr(device, "shares_memory", False)
        """Whether it is a part of a Plan that can use the other parts' memory."""
        uploaded = artifact.uploaded if artifact.uploaded is not None and self.shares else {}
        new = {key: place for key, place in weights.items() if key not in uploaded}
        requests = [Request(place.bytes.const, place.texture) for place in new.values()]
        *memories, self._status = device.allocate([*requests, Request(4)], "the weights")
        for (key, place), memory in zip(new.items(), memories, strict=True):
            uploaded[key] = memory
            self._upload(memory, artifact.weights.at(place.position.const)[: place.bytes.const])
        if self.shares:
            device.wait()  # type: ignore[attr-defined]
        self._weights = {key: uploaded[key] for key in weights}
        self._is_clear = False

    def become_part(self, spares: Spares) -> None:
        """Keep memory with the other parts of a model, which counts the runs."""
        self._spares = spares
        self._runs_per_call = 0

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[Any]:
        """The device, which no other thread is using."""
        if os.getpid() != self._process:
            raise Error("a GPU cannot be used in a forked child; start processes by 'spawn', and compile in each")
        with self._lock:
            yield self.device

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        self._walk(inputs, sizes, outputs, lambda recording: recording.play())

    def profile(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> list[KernelTime]:
        times: list[KernelTime] = []

        def play(recording: _Recording) -> None:
            seconds = self.device.time(recording.calls)
            times.extend(
                KernelTime(step.label, step.kernel, s) for step, s in zip(recording.steps, seconds, strict=True)
            )

        self._walk(inputs, sizes, outputs, play)
        return times

    def _walk(
        self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs, play: Callable[[_Recording], None]
    ) -> None:
        with self.exclusively(), self._workspace() as space:
            for number, phase in enumerate(self._plan.phases):
                if number:
                    count = np.empty(1, np.int64)
                    self.device.download(space.memory[Space.SIZES, as_index(8 * len(sizes.values)), None], count)
                    sizes = sizes.counted(int(count[0]))
                arrays = [*inputs, *outputs(sizes)]
                theirs = {n: array for n, array in enumerate(arrays) if isinstance(array, DeviceArray)}
                in_place = {n: array for n, array in theirs.items() if array.memory is not None}
                recording = self._recording(space, number, sizes, in_place)
                space.used += recording.bytes
                if theirs and not number:  # Whatever makes them may still be running.
                    self.device.wait()  # type: ignore[attr-defined]
                for position in self._uploads[number] - in_place.keys():
                    self._upload(space.caller(position), inputs[position])
                can_fail = any(step.sites for step in phase.steps)
                if can_fail and not self._is_clear:
                    self.device.upload(self._status, np.zeros(1, np.int32))
                self._is_clear &= not can_fail
                play(recording)
                if can_fail:
                    self._require_success()
            for position, result in enumerate(arrays[len(inputs) :], len(inputs)):
                if result.size and position not in in_place:
                    self.device.download(space.caller(position), result)
            if theirs:
                self.device.wait()  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _workspace(self) -> Iterator[_Workspace]:
        space = self._spares.take(self._kind, 0) or _Workspace(self._kind)
        space.used = 0
        try:
            yield space
        except Error:  # A driver may find only at a launch that it has no room. The next run must not ask for as much.
            space.clear()
            raise
        finally:
            self._spares.give(space, space.used, self._runs_per_call)

    def _upload(self, memory: Memory, array: Array) -> None:
        if array.size:
            self.device.upload(memory, array)

    def _require_success(self) -> None:
        status = np.empty(1, np.int32)
        self.device.download(self._status, status)
        if status[0]:
            raise Error(self._sites[status[0] - 1])
        self._is_clear = True

    def _recording(
        self, space: _Workspace, number: int, sizes: Sizes, in_place: Mapping[int, DeviceArray]
    ) -> _Recording:
        key = (number, *sizes.values.values(), *((n, array.address) for n, array in in_place.items()))
        if (recording := space.recordings.pop(key, None)) is None:
            needed = self._make_room(space, self._places[number], sizes)
            first_site = 1 + sum(len(step.sites) for phase in self._plan.phases[:number] for step in phase.steps)
            memory = self._weights | space.memory
            memory |= {(Space.CALLER, as_index(n), None): array.memory for n, array in in_place.items()}
            steps, calls = [], []
            for step in self._plan.phases[number].steps:
                if (call := self._call(step, sizes, memory, first_site)) is not None:
                    steps.append(step)
                    calls.append(call)
                first_site += len(step.sites)
            recording = _Recording(steps, calls, self.device.record(calls), needed)
            if len(space.recordings) >= _MOST_RECORDINGS:
                del space.recordings[next(iter(space.recordings))]
        space.recordings[key] = recording
        return recording

    def _make_room(self, space: _Workspace, places: Sequence[Place], sizes: Sizes) -> int:
        """Have memory for these places, and return how many bytes they need."""
        needs: dict[Hashable, int] = {}
        wanted: dict[Hashable, Request] = {}
        for place in places:
            key = _key(place)
            needs[key] = max(sizes[place.bytes], needs.get(key, 0))
            wanted[key] = Request(max(needs[key], space.capacity.get(key, 0)), place.texture)
        if any(size > space.capacity.get(key, -1) for key, size in needs.items()):
            space.recordings.clear()
            for key in wanted:  # The old memory goes first, so that the two need not fit together.
                space.memory.pop(key, None)
                space.capacity.pop(key, None)
            space.memory.update(zip(wanted, self.device.allocate([*wanted.values()], "a run's tensors"), strict=True))
            space.capacity.update({key: request.bytes for key, request in wanted.items()})
            space.size = sum(space.capacity.values())
            self._spares.note(space)
        return sum(needs.values())

    def _call(
        self, step: Launch, sizes: Sizes, memory: Mapping[Hashable, Memory], first_site: int
    ) -> KernelCall | None:
        """None if the grid is empty."""
        assert step.grid is not None
        blocks = tuple(sizes[count] for count in step.grid.blocks)
        if min(blocks) < 1:
            return None
        if step.grid.reach is not None and sizes[step.grid.reach] >= NARROW_LIMIT:
            raise Error(f"{step.label}: these sizes are too large for 32-bit offsets; compile for those very sizes")
        size_type = np.int64 if step.grid.reach is None else np.int32
        arguments = [memory[_key(place)] for place in step.arguments] + [size_type(sizes[d]) for d in step.dims]
        status = [self._status, np.int32(first_site)] if step.sites else []
        return KernelCall(step.kernel, blocks, step.grid.threads, arguments + status)
