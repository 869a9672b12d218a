"""Where a GPU keeps each tensor. A whole one is in global memory, and a tile belongs to a thread or to a block."""

from collections.abc import Mapping, Sequence

from tilewright.backends.gpu.target import GPUTarget
from tilewright.errors import Error, LimitError
from tilewright.ir import expr
from tilewright.ir.division import ravel
from tilewright.ir.expr import Expr
from tilewright.ir.index import ONE, Index, Size, Var, volume
from tilewright.ir.kernel import Buffer, Texture, for_all_lanes, lane
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import (
    SHARERS,
    THREAD_AXES,
    VIRTUAL,
    Block,
    Loop,
    LoopKind,
    LoopTree,
    blocks_in,
    loops_around,
)
from tilewright.lower.buffers import Buffers, Stored, Tile


class GPUBuffers(Buffers):
    def __init__(self, tree: LoopTree, target: GPUTarget, stored: Mapping[Tensor, Stored]) -> None:
        self._doubled: list[Tensor] = []
        super().__init__(tree, target, stored)
        self.doubled: set[Buffer] = {self.of[tensor] for tensor in self._doubled}
        for tensor, buffer in self.of.items():
            if buffer.scope == "arena":
                buffer.offset = None
                if tree.storage_of(tensor).layout is None and suits_texture([(tree, tensor)]):
                    buffer.texture = texture_for(tensor, Stored(tensor.dtype), target)

    def element(self, tensor: Tensor, indices: Sequence[Index]) -> Expr:
        buffer = self.of[tensor]
        if buffer.texture is None:
            return super().element(tensor, indices)
        # The row and the column come from the axes where they can, since an offset would have to be divided.
        width = 4 * buffer.texture.columns
        cut = next((n for n in range(tensor.ndim) if volume(tensor.shape[n:]) == width), 0)
        row = ravel(indices[:cut], tensor.shape[:cut])
        within = ravel(indices[cut:], tensor.shape[cut:])
        if volume(tensor.shape[cut:]) != width:
            row = within // width
            within = within % width
        return expr.load(buffer, [row, within // 4, within % 4])

    def scope(self, tile: Tile, wanted: str | None) -> str:
        if not tile.around:
            if wanted not in (None, "arena"):
                raise Error(f"'{tile.name}' passes from one launch to the next, so it cannot be {wanted}; place it")
            return "arena"
        writers = tile.inner_loops(self.tree.writers(tile.tensor))
        is_shared = any(loop.thread in THREAD_AXES and not loop.is_reduction for loop in writers)
        scope = wanted or ("shared" if is_shared else "local")
        if scope == "arena":
            raise Error(f"'{tile.name}' is a tile, and a GPU keeps none in the arena; make it local or shared")
        if scope == "local" and is_shared:
            raise Error(f"'{tile.name}' is local, but several threads fill it; compute it inside the thread loops")
        if tile.bytes.terms:
            raise LimitError(f"a tile of '{tile.name}' has {tile.bytes} bytes, and must have a constant size on a GPU")
        return scope

    def copies(self, tile: Tile, scope: str) -> list[tuple[Index, Size]]:
        """A tile has a copy for each thread, or virtual thread, that shares the memory but not the contents."""
        storage = self.tree.storage_of(tile.tensor)
        guards = [guard for writer in self.tree.writers(tile.tensor) for guard in writer.conditions]
        used = frozenset().union(*(index.uses for index in (*guards, *(axis.first for axis in storage.region or ()))))
        sharers = SHARERS["shared"] if scope == "shared" else (VIRTUAL,)
        copies = [(loop.var.index, loop.extent) for loop in tile.around if loop.thread in sharers and loop.var in used]
        if storage.is_double and tile.around[-1].var.extent is not ONE:
            if tile.around[-1].kind not in (LoopKind.SERIAL, LoopKind.UNROLLED) or scope != "shared":
                raise Error(f"'{tile.name}' is double buffered, so it must be shared, and placed at a serial loop")
            self._doubled.append(tile.tensor)
            copies.insert(0, (tile.around[-1].var.index % 2, 2))
        return copies + super().copies(tile, scope)


def texture_for(tensor: Tensor, stored: Stored, target: GPUTarget) -> Texture | None:
    shape = tuple(size for size in tensor.shape if isinstance(size, int) and size)
    return target.texture_for(shape, stored.dtype) if shape == tensor.shape and shape and shape[-1] % 4 == 0 else None


def suits_texture(uses: Sequence[tuple[LoopTree, Tensor]]) -> bool:
    """Whether kernels write a tensor only by whole texels, and some read knows in advance which element it wants."""
    gains = False
    for tree, tensor in uses:
        writers = tree.writers(tensor)
        readers = [block for block in blocks_in(tree.body) if block.reads(tensor)]
        is_both = not set(map(tree.position, writers)).isdisjoint(map(tree.position, readers))
        if is_both or not tensor.ndim or not all(map(_writes_texels, writers)):
            return False
        gains |= any((at[-1] % 4).uses <= _fixed(loops_around(b)) for b in readers for at in b.accesses(tensor))
    return gains


def _fixed(loops: Sequence[Loop]) -> set[Var]:
    """The variables that become constants in the generated code."""
    return {loop.var for loop in loops if loop.kind.is_expanded or loop.extent == 1 or loop.thread == VIRTUAL}


def _writes_texels(block: Block) -> bool:
    vector = next((loop for loop in loops_around(block) if loop.kind is LoopKind.VECTOR and loop.extent == 4), None)
    if vector is None or block.reducer is not None:
        return False
    to_lane = Rewriter({vector.var: lane(4).index})
    (*others, last) = block.written
    uniform = [*others, last // 4, *block.conditions]
    return last % 4 is vector.var.index and all(lane(4) not in for_all_lanes(to_lane.index(at)).uses for at in uniform)
