"""Prints a flat kernel as one function.

Its parameters are its buffers and then its sizes. If it has run-time checks, two more follow: the status word, and the
error code of its first check.
"""

from tilewright.backends.gpu.c.dialect import Dialect
from tilewright.backends.gpu.c.indices import IndexPrinter
from tilewright.backends.gpu.c.loops import LoopFacts
from tilewright.backends.gpu.c.memory import MemoryAccess
from tilewright.backends.gpu.c.stores import KernelFrame, print_store
from tilewright.backends.gpu.c.text import CValue, Text
from tilewright.errors import Error
from tilewright.ir import kernel as flat
from tilewright.ir.dtype import DType
from tilewright.ir.index import ONE, Atom
from tilewright.ir.kernel import Allocate, Barrier, Body, Buffer, FlatKernel, For, If, Store


def print_kernel(kernel: FlatKernel, dialect: Dialect) -> str:
    """The source text of a kernel in a dialect of C."""
    if kernel.grid is None:
        raise Error("print_kernel takes kernels that are launched one by one; describe the machine by a GPUTarget")
    text = Text(dialect)
    indices = IndexPrinter(text, DType.INT64 if kernel.grid.reach is None else DType.INT32)
    memory = MemoryAccess(text, indices, kernel.body)
    frame = KernelFrame(memory, kernel.grid, kernel.sites, flat.written(kernel.body))

    parameters = []
    for buffer in kernel.arguments:
        memory.names[buffer] = text.name(buffer.name)
        parameters.append(dialect.parameter(buffer, memory.names[buffer], buffer in frame.written))
    parameters += [f"const {indices.type} {_define(indices, dim, dim.name)}" for dim in kernel.dims]
    if kernel.sites:
        parameters.append(dialect.parameter(Buffer("status", DType.INT32, ONE, "argument"), "status", True))
        parameters.append(f"const {dialect.type(DType.INT32)} first_site")

    for buffer in flat.allocated(kernel.body):
        if buffer.scope == "shared":
            memory.names[buffer] = text.name(buffer.name)
            text.line(dialect.shared(buffer, memory.names[buffer]))
    for axis, var in kernel.grid.axes.items():
        text.line(f"const {indices.type} {_define(indices, var, axis)} = {dialect.position(axis, kernel.grid)};")
    _print_body(frame, kernel.body)
    return "\n".join([f"{dialect.header(kernel, parameters)} {{", *text.lines, "}", ""])


def _define(indices: IndexPrinter, atom: Atom, hint: str) -> str:
    name = indices.text.name(hint)
    indices.text.known[atom] = CValue(indices.dtype, (name,))
    return name


def _print_body(frame: KernelFrame, body: Body) -> None:
    text = frame.memory.text
    indices = frame.memory.indices
    for statement in body:
        if isinstance(statement, Store):
            print_store(frame, statement)
            frame.epoch += any(target.args[0].scope == "shared" for target in statement.targets)
        elif isinstance(statement, Barrier):
            text.line(text.dialect.barrier(statement.is_global))
            frame.epoch += 1
        elif isinstance(statement, Allocate):
            for buffer in statement.buffers:
                if buffer.scope == "local":
                    frame.memory.declare(buffer)
            _print_body(frame, statement.body)
        elif isinstance(statement, If):
            with text.block(f"if ({indices.is_negative(statement.guard)})"):
                _print_body(frame, statement.body)
        else:
            assert isinstance(statement, For)
            name = text.name(statement.var.name)
            extent = indices.simple(statement.extent)
            frame.epoch += 1
            for hint in text.dialect.hints(LoopFacts(statement)):
                text.line(hint)
            with text.block(f"for ({indices.type} {name} = 0; {name} < {extent}; ++{name})"):
                text.known[statement.var] = CValue(indices.dtype, (name,))
                _print_body(frame, statement.body)
