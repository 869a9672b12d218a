"""Gives each tensor a flat buffer: how large, in which scope, allocated in which loop, and where each element lies."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.ir.division import ravel
from tilewright.ir.index import ZERO, Index, Size, as_index, ceil_div, maximum, volume
from tilewright.ir.kernel import Buffer
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, LoopKind, LoopTree, blocks_in, loops_around
from tilewright.target import Target

ALIGNMENT = 64
_SMALL_TILE_BYTES = 4096


def aligned(size: Size) -> Index:
    return as_index(ceil_div(size, ALIGNMENT)) * ALIGNMENT


class Buffers:
    def __init__(self, tree: LoopTree, target: Target) -> None:
        self._tree, self._target = tree, target
        self._shapes: dict[Tensor, Sequence[Size]] = {}
        self.of: dict[Tensor, Buffer] = {}
        self.allocated_in: dict[Loop | None, list[Buffer]] = {}
        self.bytes = {"arena": ZERO, "worker": ZERO}
        for tensor in (*tree.inputs, *tree.outputs):
            self._shapes[tensor] = tensor.shape
            self.of[tensor] = Buffer(tree.names[tensor], tensor.dtype, as_index(volume(tensor.shape)), "argument")
        self.arguments = tuple(self.of.values())
        blocks = blocks_in(tree.body)
        for block in blocks:
            users = [user for user in blocks if user.tensors == block.tensors or any(map(user.reads, block.tensors))]
            for tensor in block.tensors:
                if tensor not in self.of:
                    self._allocate(tensor, users)

    def offset(self, tensor: Tensor, indices: Sequence[Index]) -> Index:
        storage = self._tree.storage_of(tensor)
        if storage.region is not None:
            indices = [index - part.first for index, part in zip(indices, storage.region, strict=True)]
        if storage.layout is not None:
            digits = [(indices[digit.axis] // digit.divisor, digit.extent) for digit in storage.layout]
            indices = [index % extent if extent else index for index, extent in digits]
        return ravel(indices, self._shapes[tensor])

    def _allocate(self, tensor: Tensor, users: Sequence[Block]) -> None:
        storage, name = self._tree.storage_of(tensor), self._tree.names[tensor]
        paths = [loops_around(user) for user in users]
        # A whole tensor is filled across iterations, so only a tile may be allocated inside a loop.
        shared = [] if storage.region is None else _common_prefix(paths)
        shape: list[Size] = [*(tensor.shape if storage.region is None else (part.span + 1 for part in storage.region))]
        if storage.layout is not None:
            shape = [digit.extent or ceil_div(shape[digit.axis], digit.divisor) for digit in storage.layout]
        inside = [loop for path in paths for loop in path[len(shared) :]]
        scope = self._scope(name, storage.scope, as_index(volume(shape)) * tensor.dtype.bytes, shared, inside)
        if scope == "local" and shape:  # Rows of whole vectors, so that each vector can be one register.
            lanes = max((loop.var.extent.const for loop in inside if loop.kind is LoopKind.VECTOR), default=1) or 1
            shape[-1] = ceil_div(shape[-1], lanes) * lanes if as_index(shape[-1]).const > 1 else shape[-1]
        size = as_index(volume(maximum(extent, 0) for extent in shape))
        self._shapes[tensor] = shape
        self.of[tensor] = Buffer(name, tensor.dtype, size, scope, self.bytes.get(scope))
        if scope in self.bytes:
            self.bytes[scope] += aligned(size * tensor.dtype.bytes)
        self.allocated_in.setdefault(shared[-1] if shared else None, []).append(self.of[tensor])

    def _scope(self, name: str, wanted: str | None, size: Index, around: list[Loop], inside: list[Loop]) -> str:
        across_threads = any(loop.kind in (LoopKind.PARALLEL, LoopKind.BOUND) for loop in inside)
        if wanted is None:
            wanted = "local" if not size.terms and size.const <= _SMALL_TILE_BYTES and not across_threads else "arena"
        if wanted == "arena":
            return "worker" if any(loop.kind is LoopKind.PARALLEL and loop.extent != 1 for loop in around) else "arena"
        if wanted == "local" and (size.terms or size.const > self._target.local_bytes):
            raise Error(
                f"'{name}' needs {size} bytes of local memory, and target '{self._target}' allows a constant of up to "
                f"{self._target.local_bytes}; compute it at an inner loop, or leave its scope unset"
            )
        if wanted == "local" and across_threads:
            raise Error(f"'{name}' is local, but several threads use it; compute it inside the parallel loop")
        if wanted != "local" and wanted not in self._target.scopes:
            scopes = ", ".join(("local", "arena", *self._target.scopes))
            raise Error(f"'{name}' has the scope '{wanted}', but target '{self._target}' has only {scopes}")
        return wanted


def _common_prefix(paths: Sequence[Sequence[Loop]]) -> list[Loop]:
    return [loops[0] for loops in zip(*paths, strict=False) if all(loop is loops[0] for loop in loops)]
