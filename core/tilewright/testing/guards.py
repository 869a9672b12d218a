"""Runs compiled code so that a stray access shows.

Arrays lie between bands of marked bytes, which must not change, or against pages that fault when they are touched.
"""

import ctypes
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.dispatch.backend import Codegen
from tilewright.errors import Error
from tilewright.ir.dtype import DType
from tilewright.ir.index import Index, maximum
from tilewright.ir.kernel import FlatKernel
from tilewright.ir.tensor import Array
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.device import Device, DeviceMemory, KernelCall, Request
from tilewright.runtime.model import Executable
from tilewright.runtime.on_device import DeviceExecutable
from tilewright.runtime.plan import ARENA, Launch, Place, Plan, Signature, TensorInfo, output_buffer
from tilewright.runtime.planning import plain_graph
from tilewright.runtime.sizes import Sizes
from tilewright.target import Target

_BAND = 4096
_MARK, _UNWRITTEN = 0xA5, 0xFF
"""The bytes of a band, and of memory that is yet to be written. As a float the second is a NaN, so it spreads."""


def fenced(array: Any, at_start: bool = False) -> Array:
    """A copy of an array that ends, or starts, at an unreadable page, so that any access past that end crashes."""
    array = np.asarray(array)
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + fence), page, 0):
            raise Error("the system refuses to protect a page of memory")
    first = page if at_start else page + room - array.nbytes
    copy = block[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy  # type: ignore[no-any-return]


class Relinking(Codegen):
    """A code generator that keeps the kernels' code, to link it for a second Plan."""

    def __init__(self, codegen: Codegen) -> None:
        self._codegen = codegen
        self.loader = codegen.loader

    def compile(self, kernels: Iterable[FlatKernel], count: int, target: Target) -> list[bytes]:
        return self._codegen.compile(kernels, count, target)

    def link(self, plan: Plan, kernels: dict[str, bytes], target: Target) -> dict[str, bytes]:
        self._kernels = dict(kernels)
        self._target = target
        return self._codegen.link(plan, kernels, target)

    def again(self, artifact: Artifact, plan: Plan) -> Artifact:
        return replace(artifact, plan=plan, code=self._codegen.link(plan, self._kernels, self._target))


class Guarded:
    """One build, loaded twice: as it is, and with each intermediate made an output so that it can be guarded."""

    def __init__(self, artifact: Artifact, codegen: Relinking, device: str | None) -> None:
        self._artifact = artifact
        self._plain = artifact.load(device)
        self._signature, self._exposed = artifact.plan.signature, self._plain
        if not isinstance(self._plain, DeviceExecutable) and (plan := _exposed(artifact.plan)) is not None:
            self._signature = plan.signature
            self._exposed = codegen.again(artifact, plan).load(device)

    def runs(self, arrays: Sequence[Array], is_emulated: bool) -> Iterator[Sequence[Array]]:
        """Run in a few ways, and yield the outputs of each. The run with bands is first, since it names the overrun."""
        signature = self._artifact.plan.signature
        if isinstance(self._plain, DeviceExecutable):
            device = _BandedDevice(self._plain.device)
            outputs = _run(DeviceExecutable(self._artifact, device), signature, arrays, lambda array, _: array.copy())
            device.require_intact()
            yield outputs
        else:
            yield _run_between_bands(self._exposed, self._signature, arrays)[: len(signature.outputs)]
        is_copied = is_emulated or isinstance(self._plain, DeviceExecutable)
        yield _run(self._plain, signature, arrays, lambda array, _: fenced(array))
        if not is_copied:
            yield _run(self._plain, signature, arrays, lambda array, _: fenced(array, at_start=True))


def _run(
    executable: Executable, signature: Signature, arrays: Sequence[Array], place: Callable[[Array, str], Array]
) -> list[Array]:
    """`place` gives the copy of each input and output that the code is to use."""
    inputs = [place(array, f"input '{info.name}'") for info, array in zip(signature.inputs, arrays, strict=True)]
    results: list[Any] = [None] * len(signature.outputs)

    def outputs(sizes: Sizes) -> list[Any]:
        for n, (info, shape) in enumerate(zip(signature.outputs, sizes.output_shapes, strict=True)):
            if results[n] is None and shape is not None:
                blank = np.full(math.prod(shape) * info.dtype.bytes, _UNWRITTEN, np.uint8)
                results[n] = place(blank.view(info.dtype.numpy).reshape(shape), f"'{info.name}'")
        return results

    executable.run(inputs, Sizes.of_inputs(signature, *(array.shape for array in arrays)), outputs)
    for info, before, after in zip(signature.inputs, arrays, inputs, strict=True):
        if before.tobytes() != after.tobytes():
            raise Error(f"it writes to its input '{info.name}'")
    return results


def _run_between_bands(executable: Executable, signature: Signature, arrays: Sequence[Array]) -> list[Array]:
    blocks: list[tuple[Array, str]] = []

    def banded(array: Array, what: str) -> Array:
        block = np.frombuffer(mmap.mmap(-1, array.nbytes + 2 * _BAND), np.uint8)
        block[:] = _MARK
        blocks.append((block, what))
        copy: Array = block[_BAND:-_BAND].view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    results = _run(executable, signature, arrays, banded)
    for block, what in blocks:
        _require_marked(block[:_BAND][::-1], f"before the start of {what}")
        _require_marked(block[-_BAND:], f"past the end of {what}")
    return results


def _require_marked(band: Array, where: str) -> None:
    if (changed := np.flatnonzero(band != _MARK)).size:
        raise Error(f"it writes out of bounds, up to {changed[-1] + 1} bytes {where}")


def _exposed(plan: Plan) -> Plan | None:
    """Return the Plan of a plain graph with each slot of the arena as one more output; None if there are none."""
    signature = plan.signature
    slots: dict[Index, TensorInfo] = {}
    for launch in plan.launches:
        for place in launch.arguments:
            if place.buffer == ARENA:
                info = slots.get(place.offset, TensorInfo(f"intermediate of {launch.label}", DType.UINT8, (0,)))
                slots[place.offset] = replace(info, shape=(maximum(info.shape[0], place.bytes),))
    if not slots:
        return None
    longer = replace(signature, outputs=(*signature.outputs, *slots.values()))
    outputs = [*map(output_buffer, range(len(longer.outputs)))]
    buffers = dict(zip(slots, outputs[len(signature.outputs) :], strict=True))

    def moved(launch: Launch) -> Launch:
        places = (Place(buffers[x.offset], bytes=x.bytes) if x.buffer == ARENA else x for x in launch.arguments)
        return replace(launch, arguments=tuple(places))

    phases = [replace(phase, steps=tuple(map(moved, phase.steps))) for phase in plan.phases]
    return replace(plan, signature=longer, body=plain_graph(longer, phases, outputs))


class _BandedDevice(Device):
    """Puts a band after each buffer. An image needs none, since it has no addresses."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.name = device.name
        self._buffers: list[tuple[DeviceMemory, int]] = []

    def upload(self, memory: DeviceMemory, array: Array) -> None:
        self._device.upload(memory, array)

    def download(self, memory: DeviceMemory, array: Array) -> None:
        self._device.download(memory, array)

    def record(self, calls: Sequence[KernelCall]) -> Callable[[], None]:
        return self._device.record(calls)

    def allocate(self, requests: Sequence[Request], purpose: str) -> list[DeviceMemory]:
        memories = self._device.allocate([x if x.texture else Request(x.bytes + _BAND) for x in requests], purpose)
        for request, memory in zip(requests, memories, strict=True):
            if request.texture is None:
                self.upload(memory, np.repeat(np.array([_UNWRITTEN, _MARK], np.uint8), [request.bytes, _BAND]))
                self._buffers.append((memory, request.bytes))
        return memories

    def require_intact(self) -> None:
        for memory, size in self._buffers:
            self.download(memory, block := np.empty(size + _BAND, np.uint8))
            _require_marked(block[size:], f"past the end of a buffer of {size} bytes on the device")
