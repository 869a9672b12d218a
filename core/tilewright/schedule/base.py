"""What all primitives share: the loop tree, the lookup of its blocks and loops, naming, errors and the trace.

In the private methods here and in the subclasses, `name` is the primitive that an error should name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from tilewright.errors import Error
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, Var
from tilewright.ir.intrinsic import Intrinsic, intrinsic_named
from tilewright.ir.printer import format_tree
from tilewright.ir.rewrite import Rewriter, redirect
from tilewright.ir.scan import Scan, require_no_step
from tilewright.ir.serial import Assign, Serial, SerialStatement, mapped, stored_to
from tilewright.ir.tensor import Compute, Tensor, stages
from tilewright.ir.tree import (
    Block,
    Loop,
    LoopTree,
    StepBlock,
    Storage,
    TreeNode,
    blocks_in,
    loops_around,
    loops_in,
    nest,
    nest_of,
)

BlockRef: TypeAlias = Block | Tensor | str
"""A block, the tensor that it computes, or its name."""
TraceEntry: TypeAlias = dict[str, Any]

PrimitiveParams = ParamSpec("PrimitiveParams")
Result = TypeVar("Result")
Self = TypeVar("Self", bound="ScheduleBase")


class ScheduleError(Error):
    """A primitive's refusal. It names the primitive, its subject and the reason, and may suggest alternatives."""

    def __init__(
        self, primitive: str, subject: object, reason: str, try_instead: Iterable[TreeNode | str] = ()
    ) -> None:
        self.primitive = primitive
        self.reason = reason
        place = repr(subject)
        if isinstance(subject, Loop) and (blocks := blocks_in([subject])):
            place += f" of {blocks[-1]!r}"
        names = [f"'{option if isinstance(option, str) else option.name}'" for option in try_instead]
        super().__init__(f"{primitive}: {place}: {reason}." + (f" Try {' or '.join(names)}." if names else ""))


_PRIMITIVES: set[str] = set()


def primitive(
    method: Callable[Concatenate[Self, PrimitiveParams], Result],
) -> Callable[Concatenate[Self, PrimitiveParams], Result]:
    """Record a method's successful calls in the trace."""
    _PRIMITIVES.add(method.__name__)

    @functools.wraps(method)
    def traced(self: Self, /, *args: PrimitiveParams.args, **kwargs: PrimitiveParams.kwargs) -> Result:
        result = method(self, *args, **kwargs)
        encoded = {name: self._encode(value) for name, value in kwargs.items()}
        self.trace.append({"primitive": method.__name__, "args": self._encode(args), "kwargs": encoded})
        return result

    return traced


def _is_trace_entry(step: object) -> bool:
    match step:
        case {"primitive": str(name), "args": [*_], "kwargs": {}}:
            return name in _PRIMITIVES
    return False


class ScheduleBase:
    def __init__(
        self, outputs: Tensor | Sequence[Tensor], *, given: Iterable[Tensor] = (), in_place: bool = False
    ) -> None:
        """Start with a plain nest for each compute.

        The `given` tensors are read as inputs, however they were defined. With `in_place`, the last output is a serial
        block whose memory already holds the tensor that it starts as, so that is neither an input nor copied.
        """
        results = list(dict.fromkeys([outputs] if isinstance(outputs, Tensor) else outputs))
        given = set(given)
        for result in results:
            if not isinstance(result, Tensor) or not isinstance(result.source, Compute) or result in given:
                raise Error(f"only the result of a compute can be scheduled, and {result!r} is not one")
        computes = stages(results, given)
        made = {tensor for compute in computes for tensor in compute.tensors}
        inputs = dict.fromkeys(tensor for compute in computes for tensor in compute.inputs if tensor not in made)
        if in_place:
            if computes[-1].overwrites not in inputs:
                raise Error(f"{results[-1]} cannot be computed in place, as it does not start as a copy of an input")
            del inputs[computes[-1].overwrites]
        self.tree = LoopTree(list(inputs), results)
        self.trace: list[TraceEntry] = []
        """The primitives applied so far, as data that JSON can hold and `replay` can apply."""
        self._taken: dict[str, set[str]] = {"loop": set(), "block": set(), "tensor": set()}
        for tensor in inputs:
            self._register(tensor)
        needed = {*results, *(tensor for compute in computes for tensor in compute.inputs)}
        for compute in computes:
            if isinstance(compute, Serial):
                first_copy, *others = self._serial_nests(compute)
                self.tree.body += others if in_place and compute is computes[-1] else [first_copy, *others]
                continue
            if isinstance(compute, Scan):
                self.tree.body += self._scan_nests(compute, needed)
                continue
            require_no_step(compute)
            self.tree.body += self._plain_nest(self._block_of(compute))

    def __str__(self) -> str:
        return format_tree(self.tree)

    @property
    def blocks(self) -> list[Block]:
        """Every block, in the order in which they run."""
        return blocks_in(self.tree.body)

    @property
    def output(self) -> Block:
        """The block that computes the last output."""
        return self.block(self.tree.outputs[-1])

    def block(self, block: BlockRef) -> Block:
        """Find a block by its name or its tensor."""
        return self._find("block", block)

    def loops(self, block: BlockRef) -> list[Loop]:
        """The loops around a block, outermost first."""
        return loops_around(self._find("loops", block))

    def producers(self, block: BlockRef) -> list[Block]:
        """The blocks whose results a block reads."""
        return self.tree.producers(self._find("producers", block))

    def consumers(self, block: BlockRef) -> list[Block]:
        """The blocks that read a block's results."""
        return self.tree.consumers(self._find("consumers", block))

    def replay(self, trace: Iterable[TraceEntry]) -> None:
        """Apply the `trace` of another schedule of the same computes."""
        for step in trace:
            if not _is_trace_entry(step):
                raise Error(f"replay: {step!r} is not a step of a schedule's trace")
            kwargs = {name: self._decode(value) for name, value in step["kwargs"].items()}
            getattr(self, step["primitive"])(*self._decode(step["args"]), **kwargs)

    def _encode(self, value: Any) -> Any:
        """Turn a primitive's argument into data that JSON can hold. Loops, blocks and tensors are given by name."""
        if isinstance(value, Loop | Block):
            return {"loop" if isinstance(value, Loop) else "block": value.name}
        if isinstance(value, Tensor):
            return {"tensor": self.tree.names[value]}
        if isinstance(value, Intrinsic):
            return {"intrinsic": value.name}
        if isinstance(value, list | tuple | range):
            return [self._encode(item) for item in value]
        return value

    def _decode(self, value: Any) -> Any:
        """Turn an argument in a trace back into the loop, block, tensor or intrinsic that it names."""
        if isinstance(value, list):
            return [self._decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "block" in value:
            return self._block_to_change("replay", value["block"])
        if "tensor" in value:
            return self._tensor("replay", value["tensor"])
        if "intrinsic" in value:
            return intrinsic_named(value["intrinsic"])
        loops = {loop.name: loop for loop in loops_in(self.tree.body)}
        if value.get("loop") not in loops:
            raise ScheduleError("replay", value.get("loop"), "this schedule has no such loop")
        return loops[value["loop"]]

    def _block_to_change(self, name: str, wanted: BlockRef) -> Block:
        """Find the block that a primitive is to change, and refuse one that is part of a serial block."""
        block = self._find(name, wanted)
        self._require_pure(name, block)
        return block

    def _find(self, name: str, wanted: BlockRef) -> Block:
        blocks = self.blocks
        for block in reversed(blocks):
            if wanted is block or wanted == block.name or wanted in block.tensors:
                return block
        raise ScheduleError(name, wanted, "this schedule has no such block", blocks)

    def _require_pure(self, name: str, *blocks: Block) -> None:
        for block in blocks:
            if self.tree.is_revised(block.tensors[0]):
                raise ScheduleError(name, block, "it is part of a serial block, of which only loops can be scheduled")

    def _require_uncarried(self, name: str, block: Block) -> None:
        if self.tree.scan_carrying(block.tensors[0]) is not None:
            raise ScheduleError(name, block, "it fills a tensor that a scan carries, so it must stay as it is")

    def _require_undecomposed(self, name: str, block: Block) -> None:
        self._require_uncarried(name, block)
        if len(self.tree.writers(block.tensors[0])) > 1:
            raise ScheduleError(name, block, "its reduction has been decomposed; do that last")

    def _tensor(self, name: str, wanted: Tensor | str) -> Tensor:
        live = [*self.tree.inputs, *self.tree.results]
        for tensor in live:
            if wanted is tensor or wanted == self.tree.names[tensor]:
                return tensor
        raise ScheduleError(name, wanted, "this schedule has no such tensor", [self.tree.names[t] for t in live])

    def _require_live(self, name: str, *loops: Loop) -> None:
        """Refuse anything that is not a loop in this schedule's tree."""
        live = set(loops_in(self.tree.body))
        for loop in loops:
            if not isinstance(loop, Loop):
                raise ScheduleError(name, loop, "expected a loop; get one from s.loops(block)")
            if loop not in live:
                raise ScheduleError(name, loop, "it has been replaced, or is another schedule's; call s.loops again")

    def _unique_name(self, kind: str, name: str) -> str:
        """Reserve a name for a loop, a block or a tensor, as `kind` says. A number is added if the name is taken."""
        taken = self._taken[kind]
        unique = name
        count = 1
        while unique in taken:
            count += 1
            unique = f"{name}_{count}"
        taken.add(unique)
        return unique

    def _register(self, tensor: Tensor) -> Tensor:
        """Give a tensor its unique name in the tree, and return the tensor."""
        if tensor not in self.tree.names:
            self.tree.names[tensor] = self._unique_name("tensor", tensor.name)
        return tensor

    def _new_loop(self, name: str, extent: Size, reduces: Tensor | None = None) -> Loop:
        return Loop(Var(self._unique_name("loop", name), extent), reduces)

    def _new_block(self, tensors: Sequence[Tensor], axes: Sequence[Var], values: Sequence[Any]) -> Block:
        tensors = tuple(map(self._register, tensors))
        name = tensors[0].name if len(tensors) == 1 else tensors[0].name.rpartition(".")[0]
        return Block(self._unique_name("block", name), tensors, tuple(axes), tuple(values))

    def _block_of(self, compute: Compute) -> Block:
        block = self._new_block(compute.tensors, compute.axes, compute.values)
        block.reduce_axes = compute.reduce_axes
        block.reducer = compute.reducer
        return block

    def _plain_nest(self, block: Block) -> list[TreeNode]:
        """Give a block one loop per axis."""
        loops = [self._new_loop(axis.name, axis.extent) for axis in block.axes]
        loops += [self._new_loop(axis.name, axis.extent, block.tensors[0]) for axis in block.reduce_axes]
        axes = (*block.axes, *block.reduce_axes)
        block.steps = [Rewriter({axis: loop.var.index for axis, loop in zip(axes, loops, strict=True)})]
        return nest(loops, [block])

    def _scan_nests(self, scan: Scan, needed: Collection[Tensor]) -> list[TreeNode]:
        """The nests of a scan: those that fill the carried tensors, the steps, and copies for the `needed` results.

        Each step runs the body, then stores a row of each stack, and last overwrites the carried tensors.
        """
        steps = self._new_loop(scan.step.name, scan.step.extent)
        steps.is_ordered = True
        steps.holds_nests = True
        steps.carried = scan.carried
        count = len(scan.carried)
        stacks = {stack: row for stack, row in zip(scan.tensors[count:], scan.rows, strict=True) if stack in needed}
        nodes = []
        for carried, start in zip(scan.carried, scan.starts, strict=True):
            nodes += self._copy_nest(f"{carried.name}.start", carried, start)

        at_step = Rewriter({scan.step: steps.var.index})
        body = []
        for compute in stages([*scan.nexts, *stacks.values()], scan.inputs):
            block = self._block_of(compute)
            block.values = tuple(map(at_step.expr, block.values))
            body += self._plain_nest(block)
        for stack, row in stacks.items():
            body += self._copy_nest(stack.name, stack, row, steps)
        for carried, new in zip(scan.carried, scan.nexts, strict=True):
            body += self._copy_nest(carried.name, carried, new)
        nodes += nest([steps], body)

        for result, carried in zip(scan.tensors, scan.carried, strict=False):
            nodes += self._copy_nest(result.name, result, carried) if result in needed else []
        return nodes

    def _copy_nest(self, name: str, target: Tensor, source: Tensor, row: Loop | None = None) -> list[TreeNode]:
        """The nest of a block that copies a tensor to another, or to the row of it that an outer loop chooses."""
        axes = [Var(f"i{n}", size) for n, size in enumerate(target.shape)]
        copied = axes if row is None else axes[1:]
        value = expr.load(source, [axis.index for axis in copied])
        block = Block(self._unique_name("block", name), (self._register(target),), tuple(axes), (value,))
        loops = [self._new_loop(axis.name, axis.extent) for axis in copied]
        around = loops if row is None else [row, *loops]
        block.steps = [Rewriter({axis: loop.var.index for axis, loop in zip(axes, around, strict=True)})]
        return nest(loops, [block])

    def _serial_nests(self, serial: Serial) -> list[TreeNode]:
        """The nests of a serial block: a plain one that fills each array, and then those of the steps."""
        tensors = {x: Tensor(x.name, x.shape, x.dtype, serial) for x in (*serial.arrays, *stored_to(serial.body))}
        tensors[serial.arrays[0]] = serial.tensors[0]
        self.tree.storage |= {new: Storage(region=()) for old, new in tensors.items() if old not in serial.arrays}
        nodes = []
        for array, start in zip(serial.arrays, serial.starts, strict=True):
            axes = [Var(f"i{n}", size) for n, size in enumerate(array.shape)]
            nodes += self._plain_nest(self._new_block([tensors[array]], axes, [start[[a.index for a in axes]]]))
        return nodes + self._steps(mapped(serial.body, redirect(tensors).expr), {})

    def _steps(
        self, body: Iterable[SerialStatement], around: Mapping[Var, Loop], *, exits: bool = False
    ) -> list[TreeNode]:
        """Turn the statements of a serial block into loops and blocks.

        `around` has the enclosing loops by their variables.
        """
        nodes: list[TreeNode] = []
        for statement in body:
            if isinstance(statement, Assign):
                tensor = self._register(statement.target.args[0])
                values = (statement.target, statement.value)
                block = StepBlock(
                    self._unique_name("block", tensor.name), (tensor,), tuple(around), values, exits=exits
                )
                block.steps = [Rewriter({var: loop.var.index for var, loop in around.items()})]
                nodes.append(block)
                continue
            loop = self._new_loop(statement.var.name, statement.var.extent)
            loop.is_ordered = not statement.is_independent
            inner = {**around, statement.var: loop}
            test = []
            if statement.condition is not expr.TRUE:
                self.tree.storage[flag := Tensor("test", (), DType.BOOL)] = Storage(region=())
                test = self._steps([Assign(flag[()], statement.condition)], inner, exits=True)
            nodes += nest([loop], test + self._steps(statement.body, inner))
        return nodes

    def _own_nest(self, name: str, block: Block, *, moving: bool = True) -> TreeNode:
        """The outermost of the loops that hold this block alone, or else the block itself.

        It refuses a block that cannot leave its place, because a producer or a consumer shares its loops.
        """
        self._require_undecomposed(name, block)
        top: TreeNode = block
        while top is not nest_of(block) and top.parent is not None and len(top.parent.body) == 1:
            top = top.parent
        for producer in self.tree.producers(block):
            # If the block does not move, only a producer inside the loops of its own reduction is in the way.
            inside = any(loop in loops_around(producer) for loop in block.reduction_loops)
            if self.tree.in_one_nest(producer, block) and (moving or inside or not block.placed):
                raise ScheduleError(name, block, f"it shares loops with {producer!r}; place consumers before producers")
        if top is not nest_of(block) and not block.placed:
            raise ScheduleError(name, block, "a consumer has been placed inside its loops")
        return top
