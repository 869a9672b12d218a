"""C for one store. Its expression has no branches: only a load that could stray is put under its conditions.

A vector stays whole where the language allows, and is otherwise worked on lane by lane.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field

from tilewright.backends.gpu.c import arithmetic
from tilewright.backends.gpu.c.indices import CheckPrinter
from tilewright.backends.gpu.c.memory import MemoryAccess, alignment
from tilewright.backends.gpu.c.text import CValue
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import Checked, Site, as_index, is_checked
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.kernel import Buffer, Grid, Store, for_all_lanes, is_inside
from tilewright.ir.rewrite import Rewriter

Conditions = tuple[Expr, ...]
"""The conditions under which a value is wanted."""
_MAX_INLINE_LENGTH = 100


@dataclass
class KernelFrame:
    """What the stores of one kernel have in common."""

    memory: MemoryAccess
    grid: Grid
    sites: list[Site]
    written: set[Buffer]
    epoch: int = 0
    """Counts the points at which shared memory may have changed."""
    needs_guards: dict[Expr, bool] = field(default_factory=dict)


def print_store(frame: KernelFrame, store: Store) -> None:
    printer = _StorePrinter(frame, store)
    if store.intrinsic is None:
        printer.assign()
    else:
        printer.accumulate(store.intrinsic)


class _StorePrinter:
    def __init__(self, frame: KernelFrame, store: Store) -> None:
        self.frame = frame
        self.store = store
        self.lane = store.lane
        self.memory = frame.memory
        self.text = frame.memory.text
        self.dialect = frame.memory.dialect
        self.count = store.lane.extent.const if store.lane else 1
        self.at = [Rewriter({store.lane: as_index(n)}) for n in range(self.count)]
        self.done: dict[object, CValue] = {}
        self.stored = [*map(expr.rounded, store.values)]
        """A compiler can see through a variable, and would merge a product into the sum of a later store."""
        self.readers = Counter(arg for node in expr.walk(self.stored) for arg in node.args if isinstance(arg, Expr))

    def assign(self) -> None:
        store = self.store
        masks = tuple(map(expr.below_zero, store.guards))
        pairs = zip(self.stored, store.targets, strict=True)
        values = [self.value(self._unrounded(*pair), masks) for pair in pairs]
        if len(values) > 1 or (not values[0].is_scalar and values[0].width == 1):
            # A later write must not be given what an earlier one has changed.
            values = [self._snapshot(value, target) for value, target in zip(values, store.targets, strict=True)]
        for target, value in zip(store.targets, values, strict=True):
            self._write(target, value, masks)
        if store.exits:
            self.text.line(f"if (!{self._leaf(store.targets[0], ()).parts[0]}) break;")

    def _unrounded(self, value: Expr, target: Expr) -> Expr:
        """Drop a cast to float16 where the dialect holds that as float32, since a store to memory rounds anyway."""
        in_memory = target.dtype is DType.FLOAT16 and target.args[0].scope != "local"
        return value.args[0] if in_memory and self.dialect.half is DType.FLOAT32 and value.op == "cast" else value

    def _snapshot(self, value: CValue, target: Expr) -> CValue:
        """Copy a value to a variable, if a write of this store could change what the value reads."""
        own_reads = (load for load in expr.loads(self.store.values) if load.args[0] is target.args[0])
        if len(self.store.targets) == 1 and all(load is target for load in own_reads):
            return value
        type_ = self.dialect.type(value.dtype, value.width)
        return value._replace(parts=tuple(self.text.copy(type_, part) for part in value.parts))

    def _write(self, target: Expr, value: CValue, masks: Conditions) -> None:
        check = functools.partial(self._checked, guards=())
        if not masks and self.memory.width(target, self.lane) == self.count:
            first = self.at[0].expr(target)
            whole = self.text.packed(value, self.count)
            self.text.line(self.memory.write(first, self.count, whole, check))
            return
        for at, part in zip(self.at, self.text.lanes(value, self.count), strict=True):
            if (condition := expr.all_of(map(at.expr, masks))) is not expr.FALSE:
                test = "" if condition is expr.TRUE else f"if ({self.value(condition, ()).parts[0]}) "
                check = functools.partial(self._checked, guards=expr.conjuncts(condition))
                self.text.line(test + self.memory.write(at.expr(target), 1, part, check))

    def accumulate(self, intrinsic: Intrinsic) -> None:
        check = functools.partial(self._checked, guards=())
        operands = [self._word(node, check) or self._operand(node) for node in self.store.values]
        sums = [self.memory.read(target, 1, check) for target in self.store.targets]
        names = [self.text.name("sum") for _ in sums]
        for name, total, target in zip(names, sums, self.store.targets, strict=True):
            self.text.line(f"{self.dialect.type(target.dtype)} {name} = {total};")
        self.text.line(self.dialect.intrinsic(intrinsic, names, operands))
        for name, target in zip(names, self.store.targets, strict=True):
            self.text.line(self.memory.write(target, 1, name, check))

    def _word(self, node: Expr, check: CheckPrinter) -> str | None:
        """Read an intrinsic's operand by one 32-bit load, if it lies so in memory and the dialect has such loads."""
        key = self._key(node, ("operand",))
        if key in self.text.known:
            return self.text.known[key].parts[0]
        if node.op != "load" or node.args[0].scope == "local" or node.args[0].texture or self.lane is None:
            return None
        buffer = node.args[0]
        first = node.args[1] - self.lane.index
        if self.lane in first.uses:
            return None
        offset = self.memory.indices.value(first, check)
        word = self.dialect.word(buffer, self.memory.names[buffer], offset, alignment(first))
        if word is None or key is None:
            return word
        self.text.known[key] = self.text.named(CValue(DType.UINT32, (word,)))
        return self.text.known[key].parts[0]

    def _operand(self, node: Expr) -> str:
        return self.dialect.operand(self.text.packed(self.value(node, ()), self.count))

    def value(self, node: Expr, guards: Conditions) -> CValue:
        if node.op == "const":
            return CValue(node.dtype, (arithmetic.literal(self.dialect, node.args[0], node.dtype),))
        if guards and not self._needs_guards(node):
            guards = ()
        for count in range(len(guards), -1, -1):
            found = self.done.get((node, guards[:count])) or self.text.known.get(self._key(node, guards[:count]))
            if found is not None:
                return found
        found = self._value(node, guards)
        is_read = node.op in ("shuffle", "select") or (node.op == "load" and node.args[0].scope != "local")
        if is_read or self.readers[node] > 1 or len(found.parts[0]) > _MAX_INLINE_LENGTH:
            found = self.text.named(found)
            if (key := self._key(node, guards)) is not None:
                self.text.known[key] = found
        self.done[node, guards] = found
        return found

    def _key(self, node: Expr, guards: tuple[object, ...]) -> object:
        """The key under which later stores may reuse a value, or None if the value may have changed by then."""
        parts = (part for part in (node, *guards) if isinstance(part, Expr))
        scopes = {buffer.scope for part in parts for buffer in self.frame.written.intersection(part.uses)}
        return None if scopes - {"shared"} else (node, guards, self.frame.epoch if scopes else None)

    def _needs_guards(self, node: Expr) -> bool:
        """Whether an expression has a range check, or a load that may be out of range or race with another thread."""
        if node not in self.frame.needs_guards:
            if node.op == "load" and node.args[0].texture is None:
                buffer, offset = node.args
                is_racy = buffer in self.frame.written and buffer.scope != "local"  # It may be another thread's.
                needs_guards = is_racy or not is_inside(buffer, offset) or is_checked(node)
            elif node.op in ("const", "load", "index", "below_zero", "shuffle"):
                needs_guards = node.op != "shuffle" and is_checked(node)
            else:
                needs_guards = any(map(self._needs_guards, node.args))
            self.frame.needs_guards[node] = needs_guards
        return self.frame.needs_guards[node]

    def _value(self, node: Expr, guards: Conditions) -> CValue:
        op = node.op
        args = node.args
        if op in ("load", "index", "below_zero"):
            return self._leaf(node, guards)
        if op == "cast" and args[0].dtype is DType.FLOAT16 and self.dialect.half is node.dtype:
            return self.value(args[0], guards)._replace(dtype=node.dtype)
        if op == "select" and all(guard.op == "below_zero" for guard in guards) and (padded := _padded_load(node)):
            return self._leaf(padded[0], tuple(dict.fromkeys(guards + padded[1])), is_padding=True)
        if arithmetic.is_rounded_product(node):  # It gets a statement of its own: C contracts only within one.
            return self.text.named(self._operation(node, [self.value(arg, guards) for arg in args[0].args]))
        if op == "select":
            sides = (args[1], args[0]), (args[2], ~args[0])
            operands = [self.value(args[0], guards), *(self.value(x, guards + _relevant(on, x)) for x, on in sides)]
        else:  # As on a CPU, a product merges only into a sum, and not into a difference.
            operands = [self.value(expr.rounded(arg) if op == "sub" else arg, guards) for arg in args]
        return self._operation(node, operands)

    def _operation(self, node: Expr, operands: list[CValue]) -> CValue:
        if arithmetic.repeats_operands(node):
            operands = [*map(self.text.named, operands)]
        if all(operand.is_scalar for operand in operands):
            return CValue(node.dtype, (self._apply(node, *(operand.parts[0] for operand in operands)),))
        if self.dialect.vector_arithmetic and self.dialect.has_vector(node.dtype, self.count):
            chooses = node.op == "select" and operands[0].is_scalar
            if chooses or arithmetic.takes_vectors(node):
                texts = [self.text.packed(operand, self.count) for operand in (operands[1:] if chooses else operands)]
                if chooses:
                    texts.insert(0, operands[0].parts[0])
                if arithmetic.repeats_operands(node):
                    texts = [self.text.let(self.dialect.type(node.dtype, self.count), text) for text in texts]
                return CValue(node.dtype, (self._apply(node, *texts),), self.count)
        lanes = zip(*(self.text.lanes(operand, self.count) for operand in operands), strict=True)
        return CValue(node.dtype, tuple(self._apply(node, *parts) for parts in lanes))

    def _apply(self, node: Expr, *operands: str) -> str:
        if node.op != "shuffle":
            return arithmetic.apply(self.dialect, node, *operands)
        word = self.dialect.type(DType.INT32)
        lane = f"({self.dialect.type(DType.UINT32)}){operands[1]}"
        if node.dtype.bytes >= 4 or self.dialect.type(node.dtype) == self.dialect.type(DType.FLOAT32):
            return self.dialect.shuffle(operands[0], lane, self.frame.grid)
        shuffled = self.dialect.shuffle(f"({word}){operands[0]}", lane, self.frame.grid)
        return f"(({self.dialect.type(node.dtype)}){shuffled})"

    def _leaf(self, node: Expr, guards: Conditions, *, is_padding: bool = False) -> CValue:
        """Print a load or an index.

        Where a guard fails, a load gives zero if it `is_padding`, and otherwise anything.
        """
        node = _uniform(node)
        guards = tuple(map(_uniform, guards))
        if expr.FALSE in guards:
            return CValue(node.dtype, (arithmetic.literal(self.dialect, 0, node.dtype),))
        guards = tuple(guard for guard in guards if guard is not expr.TRUE)
        width = self.memory.width(node, self.lane) if node.op == "load" else int(self.lane not in node.uses)
        if not width or any(self.lane in guard.uses for guard in guards):
            whole = expr.where(expr.all_of(guards), node, expr.const(0, node.dtype)) if is_padding else node
            kept = () if is_padding else guards
            lanes = (self.value(at.expr(whole), tuple(map(at.expr, kept))) for at in self.at)
            return CValue(node.dtype, tuple(value.parts[0] for value in lanes))
        check = functools.partial(self._checked, guards=guards)
        indices = self.memory.indices
        if node.op == "index":
            return CValue(node.dtype, (f"(({self.dialect.type(node.dtype)})({indices.value(node.args[0], check)}))",))
        if node.op != "load":
            return CValue(node.dtype, (f"({indices.is_negative(node.args[0], check)})",))
        text = self.memory.read(self.at[0].expr(node), width, check)
        if guards and node.args[0].texture is None:
            zero = self.text.packed(self.value(expr.const(0, node.dtype), ()), width)
            text = f"({self._all(guards)} ? {text} : {zero})"
        return CValue(node.dtype, (text,), width)

    def _all(self, guards: Conditions) -> str:
        return " && ".join([self.value(guard, guards[:n]).parts[0] for n, guard in enumerate(guards)])

    def _checked(self, atom: Checked, guards: Conditions) -> str:
        if (atom, guards) not in self.done:
            indices = self.memory.indices
            unsigned = self.dialect.type(DType.UINT64)
            (value,) = self.text.named(self.value(atom.value, guards)).parts
            inside = self.text.let("bool", f"({unsigned}){value} < ({unsigned})({indices.value(atom.extent)})")
            report = self.dialect.report("status", f"first_site + {self.frame.sites.index(atom.site)}")
            self.text.line(f"if (!{inside}{f' && {self._all(guards)}' if guards else ''}) {report}")
            position = self.text.let(indices.type, f"{inside} ? {value} : 0", "i")
            self.done[atom, guards] = CValue(indices.dtype, (position,))
        return self.done[atom, guards].parts[0]


def _padded_load(node: Expr) -> tuple[Expr, Conditions] | None:
    """Match an element of a buffer that is zero unless some guards hold. Return the load and those guards, or None."""
    conditions: Conditions = ()
    while node.op == "select" and node.args[2] is expr.const(0, node.dtype):
        conditions = conditions + expr.conjuncts(node.args[0])
        node = node.args[1]
    is_plain = node.op == "load" and node.args[0].texture is None and not is_checked(node)
    return (node, conditions) if is_plain and all(part.op == "below_zero" for part in conditions) else None


def _uniform(node: Expr) -> Expr:
    return expr.below_zero(for_all_lanes(node.args[0])) if node.op == "below_zero" else node


def _relevant(condition: Expr, node: Expr) -> Conditions:
    """The parts of a condition that matter to an expression. Those on data matter only if it has a range check."""
    parts = expr.conjuncts(condition)
    if is_checked(node):
        return parts
    return tuple(part for part in parts if not any(isinstance(used, Buffer) for used in part.uses))
