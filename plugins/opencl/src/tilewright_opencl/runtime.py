"""Runs a compiled model through pyopencl. Each weight and each slot of the arena is a buffer or an image of its own."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from tilewright import DType, Error, LimitError
from tilewright.plugin.runtime import Array, Artifact, Device, DeviceExecutable, KernelCall, Request, Stale
from tilewright_opencl import devices, programs

_Memory: TypeAlias = Any
"""A buffer or an image."""
_LESS_MEMORY = "use smaller inputs, precision='float16' or a larger device"


def load(artifact: Artifact, wanted: str | None) -> DeviceExecutable:
    device = devices.find(wanted, artifact.target, artifact.code["vendor"].decode())
    if "binary" not in artifact.code:
        return DeviceExecutable(artifact, OpenCLDevice(device, _built_now(artifact, device)))
    if (built_for := artifact.code["device"].decode()) != devices.identity(device):
        raise Stale(f"the model was built for {built_for}, not {devices.identity(device)}; compile it again")
    return DeviceExecutable(artifact, OpenCLDevice(device, artifact.code["binary"]))


def _built_now(artifact: Artifact, device: devices.DriverDevice) -> bytes:
    """An export may have been planned for another device, so it is first held to this one's limits."""
    steps = [step for phase in artifact.plan.phases for step in phase.steps]
    try:
        source = artifact.code["source"].decode()
        limit = (device.image2d_max_height, device.image2d_max_width)
        for lanes in sorted(set(re.findall(r"intel_reqd_sub_group_size\((\d+)\)", source))):
            if int(lanes) not in devices.subgroup_sizes(device):
                raise LimitError(f"{devices.name(device)} has no sub-groups of {lanes} threads")
        for texture, _ in filter(None, (place.texture for step in steps for place in step.arguments)):
            if not device.image_support or any(map(int.__gt__, texture, limit)):
                raise LimitError(f"a texture is {list(texture)}, and {devices.name(device)} allows {list(limit)}")
        return programs.build(source, artifact.plan, device) if steps else b""
    except LimitError as problem:
        cause = str(problem).rpartition("; ")[0] or problem
        raise LimitError(f"{cause}; export the model again on this machine, with device= set to this one") from None


class OpenCLDevice(Device):
    def __init__(self, device: devices.DriverDevice, binary: bytes) -> None:
        self.name = devices.name(device)
        self._cl = devices.api()
        self._device = device
        self._context = devices.context(device)
        with self._reporting():
            self._queue = self._cl.CommandQueue(self._context)
            kernels = programs.load(binary, device).all_kernels() if binary else []
            self._kernels = {kernel.function_name: kernel for kernel in kernels}

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Drivers allocate when memory is first used, so any call may find that there is none."""
        try:
            yield
        except self._cl.Error as problem:
            if isinstance(problem, self._cl.MemoryError) or "OUT_OF_" in str(problem):
                raise Error(f"{self.name} is out of memory ({problem}); {_LESS_MEMORY}") from None
            raise Error(f"{self.name} failed ({problem}); check its driver, or use another device") from None

    def allocate(self, requests: Sequence[Request], purpose: str) -> list[_Memory]:
        sizes = [request.bytes for request in requests]
        device = self._device
        if sum(sizes) > device.global_mem_size or max(sizes) > device.max_mem_alloc_size:
            raise Error(
                f"{self.name} is out of memory: cannot allocate {sum(sizes) >> 20:,} MB for {purpose}, the largest "
                f"{max(sizes) >> 20:,}, as it has {device.global_mem_size >> 20:,} MB in pieces of up to "
                f"{device.max_mem_alloc_size >> 20:,}; {_LESS_MEMORY}"
            )
        with self._reporting():
            return [*map(self._memory, requests)]

    def _memory(self, request: Request) -> _Memory:
        cl = self._cl
        if request.texture is None:
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(request.bytes, 1))
        (rows, columns), dtype = request.texture
        kind = cl.channel_type.HALF_FLOAT if dtype is DType.FLOAT16 else cl.channel_type.FLOAT
        return cl.create_image(
            self._context, cl.mem_flags.READ_WRITE, cl.ImageFormat(cl.channel_order.RGBA, kind), (columns, rows)
        )

    def upload(self, memory: _Memory, array: Array) -> None:
        place = {"origin": (0, 0), "region": memory.shape} if isinstance(memory, self._cl.Image) else {}
        with self._reporting():
            self._cl.enqueue_copy(self._queue, memory, _bytes(array), **place)

    def download(self, memory: _Memory, array: Array) -> None:
        with self._reporting():
            self._cl.enqueue_copy(self._queue, _bytes(array), memory)

    def wait(self) -> None:
        with self._reporting():
            self._queue.finish()

    def record(self, calls: Sequence[KernelCall]) -> Callable[[], None]:
        launches = [*map(self._prepared, calls)]

        def play() -> None:
            self._enqueue(self._queue, launches)

        return play

    def time(self, calls: Sequence[KernelCall]) -> list[float]:
        with self._reporting():
            self._queue.finish()
            queue = self._cl.CommandQueue(self._context, properties=self._cl.command_queue_properties.PROFILING_ENABLE)
            events = self._enqueue(queue, [*map(self._prepared, calls)])
            queue.finish()
            return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def _prepared(self, call: KernelCall) -> tuple[Any, ...]:
        everyone = tuple(blocks * threads for blocks, threads in zip(call.blocks, call.threads, strict=True))
        return self._kernels[call.kernel], list(enumerate(call.arguments)), everyone, call.threads

    def _enqueue(self, queue: Any, launches: Sequence[tuple[Any, ...]]) -> list[Any]:
        events = []
        with self._reporting():
            for kernel, arguments, everyone, threads in launches:
                for position, argument in arguments:
                    kernel.set_arg(position, argument)
                events.append(self._cl.enqueue_nd_range_kernel(queue, kernel, everyone, threads))
        return events


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view("uint8")
