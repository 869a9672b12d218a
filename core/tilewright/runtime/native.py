"""Runs an artifact on this CPU. A run is one native call, made with the GIL released."""

import ctypes
from collections.abc import Mapping, Sequence

from tilewright.errors import Error
from tilewright.ir.index import Dim, as_index
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Array
from tilewright.runtime import abi, memory
from tilewright.runtime.abi import Context
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.jit import Library
from tilewright.runtime.model import Runner
from tilewright.runtime.pool import POOL

_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)


class _Workspace:
    """What one run writes to besides its outputs. Concurrent runs each have their own."""

    def __init__(self, size: int, buffers: int) -> None:
        self.arena = memory.allocate(size, "the model's intermediate tensors")
        self.address = self.arena.ctypes.data
        self.buffers = (ctypes.c_void_p * buffers)()
        self.context = (ctypes.c_int64 * len(Context))()


class NativeExecutable:
    def __init__(self, artifact: Artifact, device: str | None) -> None:
        if device is not None:
            raise Error(f"target '{artifact.target}' runs on this machine's processor; leave out device={device!r}")
        self._artifact = artifact
        self._library = Library(code for name, code in artifact.code.items() if name != abi.POOL_OBJECT)
        self._entry = _ENTRY_TYPE(self._library.address(abi.ENTRY))
        self._zeros = memory.allocate(2 * abi.ZEROS_REACH, "padding")
        self._idle: list[_Workspace] = []

    def bind(self, sizes: Mapping[Dim, int]) -> Runner:
        plan, threads = self._artifact.plan, self._artifact.threads
        known = Rewriter({dim: as_index(size) for dim, size in sizes.items()})
        shared_bytes, worker_bytes = known.index(plan.arena_bytes).const, known.index(plan.worker_bytes).const
        arena_bytes = shared_bytes + threads * worker_bytes
        values = (ctypes.c_int64 * len(sizes))(*(sizes[dim] for dim in plan.signature.dims))
        weights, zeros = self._artifact.weights.ctypes.data, self._zeros.ctypes.data + abi.ZEROS_REACH

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            if POOL.threads < threads:
                POOL.grow(threads, self._artifact.code[abi.POOL_OBJECT])
            space = self._take_workspace(arena_bytes, len(inputs) + len(outputs))
            space.buffers[:] = [array.ctypes.data for array in (*inputs, *outputs)]
            workers = space.address + shared_bytes
            space.context[:] = [0, threads, POOL.address, POOL.parallel, workers, worker_bytes, zeros]
            failed = self._entry(space.buffers, values, weights, space.address, space.context)
            status = space.context[Context.STATUS]
            self._idle.append(space)
            if failed:
                step = plan.steps[failed - 1]
                raise Error(f"{step.label}: {step.sites[status - 1]}")

        return run

    def _take_workspace(self, size: int, buffers: int) -> _Workspace:
        try:
            space = self._idle.pop()
        except IndexError:
            return _Workspace(size, buffers)
        return space if space.arena.size >= size else _Workspace(size, buffers)
