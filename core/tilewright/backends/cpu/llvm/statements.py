"""A flat kernel as an LLVM module: one function for the kernel, and one for the body of each parallel loop."""

import functools
import itertools

from tilewright.backends.cpu.llvm.builder import (
    Builder,
    Module,
    Value,
    i32,
    i64,
    memory_type,
)
from tilewright.backends.cpu.llvm.indices import Indices
from tilewright.backends.cpu.llvm.stores import FunctionState, emit_scalar, emit_store
from tilewright.backends.cpu.parallelism import PARALLEL_POINTS, has_open_extents, most_iterations
from tilewright.ir import kernel as flat
from tilewright.ir.guards import Guard
from tilewright.ir.kernel import Allocate, Body, Buffer, FlatKernel, For, If, Let, Prefetch, Statement, Store
from tilewright.ir.rewrite import typical
from tilewright.ir.tree import LoopKind
from tilewright.runtime.abi import Context
from tilewright.target import Target


def emit_kernel(kernel: FlatKernel, target: Target, symbol: str | None = None) -> str:
    """The LLVM text of a kernel, with the calling convention of `runtime.abi`. Its symbol is its name by default."""
    module = Module(target=target)
    code = Builder(module)
    for position, buffer in enumerate(kernel.arguments):
        code.remember(buffer, code.slot(Value("ptr", "%arguments"), position, "ptr"))
    for position, dim in enumerate(kernel.dims):
        code.remember(dim, code.slot(Value("ptr", "%sizes"), position, "i64"))
    frame = FunctionState(
        code, Value("ptr", "%context"), frozenset(kernel.arguments) - flat.written(kernel.body), kernel.sites
    )
    _FunctionEmitter(frame, {"arena": Value("ptr", "%workspace")}).body(kernel.body)
    code.finish(f"void @{symbol or kernel.name}(ptr %arguments, ptr %sizes, ptr %workspace, ptr %context)")
    return str(module)


class _FunctionEmitter:
    """Emits the statements of one function. `scratch` has the address of the workspace for each scope."""

    def __init__(self, frame: FunctionState, scratch: dict[str, Value]) -> None:
        self.frame = frame
        self.code = frame.code
        self.indices = Indices(frame.code)
        self.scratch = scratch

    def body(self, body: Body) -> None:
        """Emit statements in order. Neighbouring stores with the same scalar guards share one branch."""
        for guards, run in itertools.groupby(body, _scalar_guards):
            if guards:
                condition = self.code.fold("and", map(self.indices.is_negative, guards))
                self.code.branch(condition, functools.partial(self._statements, tuple(run)))
            else:
                self._statements(tuple(run))

    def _statements(self, body: Body) -> None:
        for statement in body:
            if isinstance(statement, Store):
                emit_store(self.frame, statement, [guard for guard in statement.guards if statement.lane in guard.uses])
            elif isinstance(statement, Prefetch):
                self._prefetch(statement)
            elif isinstance(statement, If):
                then, otherwise = (functools.partial(self.body, side) for side in (statement.body, statement.otherwise))
                self.code.branch(self.indices.is_negative(statement.guard), then, otherwise)
            elif isinstance(statement, Allocate):
                self._allocate(statement)
            elif isinstance(statement, Let):
                self.code.remember(statement.var, emit_scalar(self.frame, statement.value))
                self.body(statement.body)
            elif not isinstance(statement, For):
                raise AssertionError(f"only a GPU has {statement}")
            elif statement.kind is LoopKind.PARALLEL:
                self._parallel(statement)
            else:
                self._loop(statement, i64(0), self.indices.value(statement.extent), statement.extent.lo < 1)

    def _loop(self, loop: For, begin: Value, end: Value, may_be_empty: bool) -> None:
        is_narrow = self.code.module.is_32_bit and loop.var.hi < 2**31 - 1
        trips = typical(loop.var.extent)
        is_outer = any(isinstance(statement, For) for statement in flat.statements(loop.body))
        with self.code.loop(
            begin, end, may_be_empty=may_be_empty, is_narrow=is_narrow, trips=trips, is_outer=is_outer
        ) as position:
            self.code.remember(loop.var, position)
            self.body(loop.body)

    def _allocate(self, statement: Allocate) -> None:
        for buffer in statement.buffers:
            if buffer.offset is not None:
                start = self.code.offset(self.scratch[buffer.scope], "i8", self.indices.value(buffer.offset))
                self.code.remember(buffer, start)
            elif buffer.scope == "local" and buffer not in self.code.known:
                self.code.remember(buffer, self.code.alloca(f"[{buffer.size.const} x {memory_type(buffer.dtype)}]"))
        self.body(statement.body)

    def _prefetch(self, statement: Prefetch) -> None:
        pointer = self.indices.address(statement.buffer, statement.offset.terms, statement.offset.const)
        read = i32(0)
        locality = i32(4 - statement.level)
        data = i32(1)
        self.code.perform("llvm.prefetch.p0", pointer, read, locality, data)

    def _parallel(self, loop: For) -> None:
        """Emit a parallel loop. Its body becomes a function of its own, and a closure carries all that it uses."""
        code = self.code
        context = self.frame.context
        used = flat.uses(loop.body)
        captured = [key for key in code.known if key in used]
        closure = code.pack([context, *(code.known[key] for key in captured)])

        task = Builder(code.module)
        task_closure = Value("ptr", "%closure")
        task_context = task.slot(task_closure, 0, "ptr")
        for position, key in enumerate(captured, start=1):
            task.remember(key, task.slot(task_closure, position, "ptr" if isinstance(key, Buffer) else "i64"))
        start = task.binary("mul", Value("i64", "%worker"), task.slot(task_context, Context.WORKER_BYTES, "i64"))
        own_slice = task.offset(task.slot(task_context, Context.WORKER_MEMORY, "ptr"), "i8", start)
        emitter = _FunctionEmitter(self.frame._replace(code=task, context=task_context), {"worker": own_slice})
        emitter._loop(loop, Value("i64", "%begin"), Value("i64", "%end"), may_be_empty=False)
        name = f"@task{len(code.module.functions)}"
        task.finish(f"internal void {name}(ptr %closure, i64 %begin, i64 %end, i64 %worker)")

        pool = code.slot(context, Context.POOL, "ptr")
        threads = code.slot(context, Context.THREADS, "i64")
        if has_open_extents(loop):  # A schedule has already weighed threads against work that is fixed.
            is_little = code.binary("icmp slt", self._elements_stored((loop,)), i64(PARALLEL_POINTS))
            threads = code.select(is_little, i64(1), threads)
        arguments = f"{pool}, ptr {name}, {closure}, {self.indices.value(loop.extent)}, {threads}"
        code.line(f"call void {code.slot(context, Context.PARALLEL, 'ptr').ref}({arguments})")

    def _elements_stored(self, body: Body) -> Value:
        """Work out, at run time, at most how many elements some statements store. Outer loops must not affect that."""
        fixed = sum(_lanes(statement) for statement in body if isinstance(statement, Store))
        counts = [i64(fixed)]
        for statement in body:
            if isinstance(statement, For):
                extent = self.indices.value(most_iterations(statement))
                counts.append(self.code.binary("mul", extent, self._elements_stored(statement.body)))
            elif isinstance(statement, If):
                sides = map(self._elements_stored, (statement.body, statement.otherwise))
                counts.append(self.code.intrinsic("smax", *sides))
            elif isinstance(statement, Allocate | Let):
                counts.append(self._elements_stored(statement.body))
        return self.code.fold("add", counts)


def _lanes(store: Store) -> int:
    return 1 if store.lane is None else store.lane.extent.const


def _scalar_guards(statement: Statement) -> tuple[Guard, ...]:
    """The guards of a store that do not vary by lane."""
    if not isinstance(statement, Store):
        return ()
    return tuple(guard for guard in statement.guards if statement.lane not in guard.uses)
