"""The loop tree that a schedule rewrites: loops, with pure blocks as leaves."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.guards import Guard
from tilewright.ir.index import Index, Size, Var, as_size
from tilewright.ir.interval import Interval
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.tensor import Reducer, Tensor

BLOCK_AXES = ("block.x", "block.y", "block.z")
THREAD_AXES = ("lane", "thread.x", "thread.y", "thread.z")
"""The threads of a block, fastest first. Those that differ only in their lane are a subgroup."""
VIRTUAL = "vthread"
"""Virtual threads: one real thread runs all iterations of such a loop, interleaved statement by statement."""
SHARERS = {"shared": (*THREAD_AXES, VIRTUAL), "subgroup": ("lane",)}
"""For each scope, the thread axes whose threads all see the same tile."""


class LoopKind(enum.StrEnum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTOR = "vector"
    UNROLLED = "unrolled"
    BOUND = "bound"

    @property
    def is_expanded(self) -> bool:
        """Whether the iterations exist side by side in the code, so that the extent must be a constant."""
        return self in (LoopKind.VECTOR, LoopKind.UNROLLED)


@dataclass(frozen=True, eq=False)
class PrefetchHint:
    """Fetch what iteration `ahead + distance` reads of `tensor`, a share per iteration of the loop with the hint."""

    tensor: Tensor
    ahead: Loop
    distance: int
    level: int


@dataclass(eq=False, repr=False)
class Loop:
    """A loop over `var`, and the handle by which a schedule names it. Its extent never depends on another loop."""

    var: Var
    reduces: Tensor | None = None
    """The tensor into which this loop's iterations accumulate, if it is a reduction loop."""
    kind: LoopKind = LoopKind.SERIAL
    thread: str | None = None
    intrinsic: Intrinsic | None = None
    prefetches: list[PrefetchHint] = field(default_factory=list)
    body: list[TreeNode] = field(default_factory=list)
    parent: Loop | None = None
    is_ordered: bool = False
    """Whether its iterations may see each other's stores, as in a scan or in some loops of a serial block."""
    holds_nests: bool = False
    """Whether its body is a list of nests, as the kernel's is. That is so for the steps of a scan, and for the
    innermost of the loops that `tile_nests` makes. The blocks in it may move among those nests, but cannot leave."""
    carried: tuple[Tensor, ...] = ()
    """For the steps of a scan: the tensors that are filled before the loop, and again at the end of each step."""

    @property
    def may_exit(self) -> bool:
        """Whether a step of a serial block can end this loop early."""
        return any(isinstance(node, StepBlock) and node.exits for node in self.body)

    @property
    def name(self) -> str:
        return self.var.name

    @property
    def extent(self) -> Size:
        return as_size(self.var.extent)

    @property
    def is_reduction(self) -> bool:
        return self.reduces is not None

    def __repr__(self) -> str:
        return f"loop '{self.name}'"


@dataclass(eq=False, repr=False)
class Block:
    """Writes `values` to `tensors` at `axes`, or with a `reducer` folds them in.

    The definition is in terms of the block's own axes. `steps` carry those to the variables of the loops around it,
    one substitution per primitive. They are applied in turn, not composed, because a step may simplify by a range
    that later steps blur: after `c = 24*g + o`, `c // 24` is `g`, even once `o` is split with a tail.
    """

    name: str
    tensors: tuple[Tensor, ...]
    axes: tuple[Var, ...]
    values: tuple[Expr, ...]
    reduce_axes: tuple[Var, ...] = ()
    reducer: Reducer | None = None
    domain: tuple[Guard, ...] = ()
    """A reduction takes a term only where all of these hold. They are in terms of the block's axes."""
    needed: tuple[Guard, ...] = ()
    """Nothing reads an element unless all of these hold, so it is not worked out. They are in terms of the axes too."""
    initialises: bool = True
    """False for a reduction whose identity another block stores."""
    steps: list[Rewriter] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    """The tests for tails, in terms of the loop variables. The block runs only where all of them hold."""
    placed: bool = False
    """Whether `compute_at` has put the block inside a consumer's loops."""
    parent: Loop | None = None

    def bind(self, index: Index) -> Index:
        """Translate an index over the block's axes into one over the variables of the loops around it."""
        for step in self.steps:
            index = step.index(index)
        return index

    def bind_expr(self, value: Expr) -> Expr:
        """Translate an expression over the block's axes into one over the variables of the loops around it."""
        for step in self.steps:
            value = step.expr(value)
        return value

    @property
    def written(self) -> tuple[Index, ...]:
        """The indices stored to, over the loop variables."""
        return tuple(self.bind(axis.index) for axis in self.axes)

    @property
    def conditions(self) -> tuple[Guard, ...]:
        """All the guards that must hold for the block to run, in terms of the loop variables."""
        return (*self.guards, *map(self.bind, (*self.domain, *self.needed)))

    @property
    def is_plain(self) -> bool:
        """Whether it still has one unmarked loop for each axis."""
        is_unmarked = all(loop.kind is LoopKind.SERIAL for loop in loops_around(self))
        return len(self.steps) == 1 and not self.placed and is_unmarked

    @property
    def reduction_loops(self) -> list[Loop]:
        return [loop for loop in loops_around(self) if loop.reduces is self.tensors[0]]

    @property
    def loads(self) -> list[Expr]:
        return expr.loads(self.values)

    @property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys(load.args[0] for load in self.loads))

    def accesses(self, tensor: Tensor) -> list[tuple[Index, ...]]:
        """The indices at which the block reads or writes a tensor, over the loop variables."""
        reads = [tuple(map(self.bind, load.args[1:])) for load in self.loads if load.args[0] is tensor]
        return [*reads, self.written] if tensor in self.tensors else reads

    def reads(self, tensor: Tensor) -> bool:
        return any(tensor in value.uses for value in self.values)

    def __repr__(self) -> str:
        return f"block '{self.name}'"


@dataclass(eq=False, repr=False)
class StepBlock(Block):
    """One store of a serial block. Its `values` are a load of the element to store to, and what to store there."""

    exits: bool = False
    """Whether the loop around it ends if what it stores is false."""

    @property
    def written(self) -> tuple[Index, ...]:
        return tuple(map(self.bind, self.values[0].args[1:]))


TreeNode: TypeAlias = Loop | Block


@dataclass(frozen=True)
class Digit:
    """One axis of a stored layout: `index[axis] // divisor % extent`, with no `%` for an axis's leading digit."""

    axis: int
    divisor: int
    extent: int | None


@dataclass(frozen=True)
class Storage:
    """Where and how an intermediate tensor is kept."""

    scope: str | None = None
    region: tuple[Interval, ...] | None = None
    """The box that is live at any one time, over the enclosing loops' variables; None for the whole tensor."""
    layout: tuple[Digit, ...] | None = None
    gap: int = 0
    """The number of unused elements after each row."""
    is_double: bool = False


def descendants(nodes: Sequence[TreeNode]) -> Iterator[TreeNode]:
    """Every loop and block in or under `nodes`, in the order in which they run."""
    pending = list(nodes)[::-1]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, Loop):
            pending += node.body[::-1]


def blocks_in(nodes: Sequence[TreeNode]) -> list[Block]:
    """Every block in or under `nodes`, in order. Each primitive asks many times, so this avoids `descendants`."""
    blocks = []
    for node in nodes:
        while isinstance(node, Loop) and len(node.body) == 1:
            (node,) = node.body
        if isinstance(node, Loop):
            blocks += blocks_in(node.body)
        else:
            blocks.append(node)
    return blocks


def loops_in(nodes: Sequence[TreeNode]) -> list[Loop]:
    return [node for node in descendants(nodes) if isinstance(node, Loop)]


def loops_around(node: TreeNode) -> list[Loop]:
    """The loops that enclose a node, outermost first."""
    loops = []
    while node.parent is not None:
        node = node.parent
        loops.append(node)
    return loops[::-1]


def path_to(loop: Loop) -> list[Loop]:
    """The loops around a loop, and then itself."""
    return [*loops_around(loop), loop]


def nest_of(node: TreeNode) -> TreeNode:
    """The nest that a node is part of. Its parent is None, or a loop that holds nests."""
    while node.parent is not None and not node.parent.holds_nests:
        node = node.parent
    return node


def nest(loops: Sequence[Loop], body: Sequence[TreeNode]) -> list[TreeNode]:
    """Put `body` inside `loops`, outermost first."""
    nodes = list(body)
    for loop in reversed(loops):
        loop.body = nodes
        for node in nodes:
            node.parent = loop
        nodes = [loop]
    return nodes


@dataclass(eq=False)
class LoopTree:
    """The nests of one kernel, in the order in which they run."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    body: list[TreeNode] = field(default_factory=list)
    storage: dict[Tensor, Storage] = field(default_factory=dict)
    names: dict[Tensor, str] = field(default_factory=dict)
    """A name for each tensor that no other has."""
    variants: list[tuple[Index, LoopTree]] = field(default_factory=list)
    """Other trees that give the same results from the same inputs, each with a guard on sizes. The first whose guard
    is negative may run in this one's place. This one serves every size, so a lowering is free to leave them out."""

    @property
    def results(self) -> list[Tensor]:
        """Every tensor that a block writes."""
        return list(dict.fromkeys(tensor for block in blocks_in(self.body) for tensor in block.tensors))

    def siblings(self, node: TreeNode) -> list[TreeNode]:
        return self.body if node.parent is None else node.parent.body

    def insert(self, nodes: Sequence[TreeNode], beside: TreeNode, *, after: bool = False) -> None:
        siblings = self.siblings(beside)
        position = siblings.index(beside) + after
        siblings[position:position] = nodes
        for node in nodes:
            node.parent = beside.parent

    def remove(self, node: TreeNode) -> None:
        self.siblings(node).remove(node)

    def position(self, node: TreeNode) -> int:
        """The number of the top-level nest that holds `node`."""
        return self.body.index([*loops_around(node), node][0])

    def in_one_nest(self, a: TreeNode, b: TreeNode) -> bool:
        return nest_of(a) is nest_of(b)

    def position_in(self, holder: Loop | None, node: TreeNode) -> int:
        """The number of the child of `holder`, or of the kernel, that holds `node`. It is -1 if the node is outside."""
        path = [*loops_around(node), node]
        return next((self.siblings(part).index(part) for part in path if part.parent is holder), -1)

    def scan_carrying(self, tensor: Tensor) -> Loop | None:
        """The loop over the steps of the scan that carries this tensor, if one does."""
        return next((loop for loop in loops_in(self.body) if tensor in loop.carried), None)

    def plain_scan_from(self, block: Block) -> list[TreeNode]:
        """If the block starts a scan that has not been scheduled: the nests that fill its tensors, and its steps."""
        steps = self.scan_carrying(block.tensors[0])
        if steps is None or steps.parent is not None or block is not self.writers(steps.carried[0])[0]:
            return []
        nests = self.body[self.position(block) : self.position(steps) + 1]
        return nests if all(member.is_plain for member in blocks_in(nests)) else []

    def writers(self, tensor: Tensor) -> list[Block]:
        return [block for block in blocks_in(self.body) if tensor in block.tensors]

    def consumers(self, block: Block) -> list[Block]:
        return [other for other in blocks_in(self.body) if any(map(other.reads, block.tensors))]

    def is_revised(self, tensor: Tensor) -> bool:
        """Whether the tensor is a variable of a serial block that some step stores to."""
        return any(isinstance(block, StepBlock) for block in self.writers(tensor))

    def producers(self, block: Block) -> list[Block]:
        return [other for other in blocks_in(self.body) if any(map(block.reads, other.tensors))]

    def storage_of(self, tensor: Tensor) -> Storage:
        return self.storage.get(tensor, Storage())

    def change_storage(self, block: Block, **changes: Any) -> None:
        for tensor in block.tensors:
            self.storage[tensor] = replace(self.storage_of(tensor), **changes)

    def substitute(self, nodes: Sequence[TreeNode], variables: Mapping[Var, Index]) -> None:
        """Replace loop variables in everything under `nodes`."""
        step = Rewriter(variables)
        for block in blocks_in(nodes):
            block.steps.append(step)
            block.guards = [step.index(guard) for guard in block.guards]
        for tensor, storage in self.storage.items():
            if storage.region is not None:
                region = tuple(Interval(step.index(axis.first), axis.span) for axis in storage.region)
                self.storage[tensor] = replace(storage, region=region)
