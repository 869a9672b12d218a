"""Gives each tensor a flat buffer: how large, in which scope, allocated in which loop, and where each element lies."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.division import ravel
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Index, Size, as_index, ceil_div, maximum, volume
from tilewright.ir.kernel import Buffer, Texture
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Loop, LoopKind, LoopTree, blocks_in, loops_around
from tilewright.lower.encoding import BitPacking, BlockEncoding, BlockTable
from tilewright.target import Target

ALIGNMENT = 64
_SMALL_TILE_BYTES = 4096


def aligned(size: Size) -> Index:
    return as_index(ceil_div(size, ALIGNMENT)) * ALIGNMENT


def _buffer_dtype(dtype: DType) -> DType:
    """A kernel holds the values of a storage-only type as their bytes."""
    return DType.UINT8 if dtype.is_storage_only else dtype


def _as_dtype(load: Expr, dtype: DType) -> Expr:
    """Return what a load from a buffer means, given the type of the values in the buffer."""
    return expr.make("bitcast", dtype, load) if dtype.is_storage_only else load


@dataclass(frozen=True)
class Stored:
    """How an argument lies in memory."""

    dtype: DType
    texture: Texture | None = None
    encoding: BlockEncoding = field(default_factory=BlockEncoding)


@dataclass(frozen=True)
class Tile:
    """An intermediate tensor, or the part of it that is live at once."""

    tensor: Tensor
    name: str
    bytes: Index
    around: list[Loop]
    """The loops in which it is allocated."""
    users: list[Block]

    def inner_loops(self, blocks: Sequence[Block]) -> list[Loop]:
        return [loop for block in blocks for loop in loops_around(block)[len(self.around) :]]


class Buffers:
    """The buffer of each tensor in a loop tree, and the layout of its elements there."""

    def __init__(
        self, tree: LoopTree, target: Target, stored: Mapping[Tensor, Stored], arguments: Sequence[Buffer] = ()
    ) -> None:
        """A variant of a kernel is given that kernel's `arguments`, to use as its own."""
        self.tree = tree
        self.target = target
        self._shapes: dict[Tensor, Sequence[Size]] = {}
        self._copies: dict[Tensor, list[Index]] = {}
        self.of: dict[Tensor, Buffer] = {}
        self.allocated_in: dict[Loop | None, list[Buffer]] = {}
        self.bytes = {"arena": ZERO, "worker": ZERO}
        self._forms = stored
        for position, tensor in enumerate((*tree.inputs, *tree.outputs)):
            form = self._form(tensor)
            packing = self.packing(tensor)
            self._shapes[tensor] = tensor.shape if packing is None else packing.shape(tensor.shape)
            size = as_index(volume(self._shapes[tensor]))
            dtype = _buffer_dtype(form.dtype)
            self.of[tensor] = Buffer(tree.names[tensor], dtype, size, "argument", None, form.texture, position)
        self._tables: dict[tuple[Tensor, BlockTable], Tensor] = {}
        """The scales and zero points of the encoded inputs. They are the kernel's last arguments."""
        for tensor in tree.inputs:
            for table in self._form(tensor).encoding.tables:
                self._add_table(tensor, table)
        if arguments:
            self.of = dict(zip(self.of, arguments, strict=True))
        self.arguments = tuple(self.of.values())
        blocks = blocks_in(tree.body)
        for block in blocks:
            users = [user for user in blocks if user.tensors == block.tensors or any(map(user.reads, block.tensors))]
            for tensor in block.tensors:
                if tensor not in self.of:
                    self._allocate(tensor, users)

    def _form(self, tensor: Tensor) -> Stored:
        return self._forms.get(tensor) or Stored(tensor.dtype)

    def packing(self, tensor: Tensor) -> BitPacking | None:
        """How a tensor's elements share bytes, if they do."""
        return self._form(tensor).encoding.packing

    def _add_table(self, tensor: Tensor, table: BlockTable) -> None:
        entries = Tensor(f"{self.tree.names[tensor]}.{table.name}", table.shape(tensor.shape), table.dtype)
        size = as_index(volume(entries.shape))
        buffer = Buffer(entries.name, _buffer_dtype(table.dtype), size, "argument", position=len(self.of))
        self.of[entries] = buffer
        self._tables[tensor, table] = entries

    def read(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        """The value of an element, decoded to the tensor's own dtype."""

        def entry(table: BlockTable) -> Expr:
            offset = table.offset(indices, tensor.shape)
            return _as_dtype(expr.load(self.of[self._tables[tensor, table]], [offset]), table.dtype)

        form = self._form(tensor)
        if (packing := form.encoding.packing) is None:
            value = _as_dtype(self.element(tensor, indices), form.dtype)
        else:
            value = packing.value_at(indices, functools.partial(self.element, tensor))
        return form.encoding.decode(value, entry, tensor.dtype)

    def element(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        """The load of an element, in the dtype that it is stored in."""
        return expr.load(self.of[tensor], [self.offset(tensor, indices)])

    def offset(self, tensor: Tensor, indices: Sequence[Index]) -> Index:
        storage = self.tree.storage_of(tensor)
        if storage.region is not None:
            indices = [index - part.first for index, part in zip(indices, storage.region, strict=True)]
        if storage.layout is not None:
            digits = [(indices[digit.axis] // digit.divisor, digit.extent) for digit in storage.layout]
            indices = [index % extent if extent else index for index, extent in digits]
        return ravel([*self._copies.get(tensor, ()), *indices], self._shapes[tensor])

    def _allocate(self, tensor: Tensor, users: list[Block]) -> None:
        storage = self.tree.storage_of(tensor)
        # A whole tensor is filled across iterations, so only a tile may be allocated inside a loop.
        around = [] if storage.region is None else _common_prefix([loops_around(user) for user in users])
        shape: list[Size] = [*(tensor.shape if storage.region is None else (part.span + 1 for part in storage.region))]
        if storage.layout is not None:
            shape = [digit.extent or ceil_div(shape[digit.axis], digit.divisor) for digit in storage.layout]
        tile = Tile(tensor, self.tree.names[tensor], as_index(volume(shape)) * tensor.dtype.bytes, around, users)
        scope = self.scope(tile, storage.scope)
        if scope not in ("local", "arena", "worker", *self.target.scopes):
            scopes = ", ".join(("local", "arena", *self.target.scopes))
            raise Error(f"'{tile.name}' has the scope '{scope}', but target '{self.target}' has only {scopes}")
        is_tensorized = any(loop.intrinsic in self.target.intrinsics for loop in tile.inner_loops(users))
        if scope == "local" and shape and not is_tensorized:
            # Rows of whole vectors, so that each vector can be one register.
            vectors = (loop.var.extent.const for loop in tile.inner_loops(users) if loop.kind is LoopKind.VECTOR)
            lanes = max(vectors, default=1) or 1
            shape[-1] = ceil_div(shape[-1], lanes) * lanes if as_index(shape[-1]).const > 1 else shape[-1]
        if storage.gap and shape:
            shape[-1] += storage.gap
        copies = self.copies(tile, scope)
        self._copies[tensor] = [at for at, _ in copies]
        self._shapes[tensor] = [*(count for _, count in copies), *shape]
        size = as_index(volume(maximum(extent, 0) for extent in self._shapes[tensor]))
        self.of[tensor] = Buffer(tile.name, _buffer_dtype(tensor.dtype), size, scope, self.bytes.get(scope))
        if scope in self.bytes:
            self.bytes[scope] += aligned(size * tensor.dtype.bytes)
        self.allocated_in.setdefault(around[-1] if around else None, []).append(self.of[tensor])

    def scope(self, tile: Tile, wanted: str | None) -> str:
        """Choose where a tile is kept, or check the scope that the schedule wants. Small private tiles are local."""
        size = tile.bytes
        across_threads = any(loop.kind is LoopKind.PARALLEL for loop in tile.inner_loops(tile.users))
        if wanted is None:
            wanted = "local" if not size.terms and size.const <= _SMALL_TILE_BYTES and not across_threads else "arena"
        if wanted == "arena" and any(loop.kind is LoopKind.PARALLEL and loop.extent != 1 for loop in tile.around):
            return "worker"
        if wanted == "local" and (size.terms or size.const > self.target.local_bytes):
            raise Error(
                f"'{tile.name}' needs {size} bytes of local memory, and target '{self.target}' allows a constant of up "
                f"to {self.target.local_bytes}; compute it at an inner loop, or leave its scope unset"
            )
        if wanted == "local" and across_threads:
            raise Error(f"'{tile.name}' is local, but several threads use it; compute it inside the parallel loop")
        return wanted

    def copies(self, tile: Tile, scope: str) -> list[tuple[Index, Size]]:
        """The loops for which a tile needs a copy in each iteration, each as its variable and its extent."""
        return [(loop.var.index, loop.extent) for loop in tile.around if loop.kind is LoopKind.VECTOR]


def _common_prefix(paths: Sequence[Sequence[Loop]]) -> list[Loop]:
    return [loops[0] for loops in zip(*paths, strict=False) if all(loop is loops[0] for loop in loops)]
