"""What an export and a kernel library both need to call a compiled Plan from C."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from tilewright.backends.cpu.llvm.builder import FALSE, Builder, Module, Value, i32, i64
from tilewright.backends.cpu.llvm.library.support import Messages
from tilewright.ir import expr
from tilewright.ir.index import Dim, as_index
from tilewright.ir.tensor import Check
from tilewright.runtime import abi
from tilewright.runtime.abi import Context, FrameLayout
from tilewright.runtime.plan import Plan, PlanStatement, Reserve, SetSizes, TensorInfo

_POOL = (
    "@tw_pool = external global i8",
    "@zeros = external global i8",
    "declare void @tw_parallel(ptr, ptr, ptr, i64, i64)",
)


@dataclass(frozen=True)
class StandalonePlan:
    """A Plan that also does the arithmetic on shapes that is otherwise Python's, so its caller only moves numbers."""

    plan: Plan
    layout: FrameLayout
    input_slots: list[list[int | None]]
    """For each axis of each input, the slot of the frame that takes its size; None if the size is fixed."""
    output_slots: list[list[int]]
    """For each axis of each output, the slot that has its size once the run asks for that output."""

    @staticmethod
    def of(plan: Plan) -> StandalonePlan:
        signature = plan.signature
        unbound = set(signature.initial_dims)
        body: list[PlanStatement] = []
        input_dims: list[list[Dim | None]] = []
        for position, info in enumerate(signature.given_inputs):
            input_dims.append([])
            for axis, size in enumerate(map(as_index, info.shape)):
                dim = None
                if isinstance(size.atom, Dim) and size.atom in unbound:
                    dim = size.atom
                    unbound.remove(dim)
                elif size.terms:
                    dim = Dim(f"axis {axis} of input {position}")
                    differs = expr.below_zero(dim.index - size) | expr.below_zero(size - dim.index)
                    body.append(Check(~differs, misfit_message(info)))
                input_dims[-1].append(dim)
        body += signature.initial_checks

        output_dims = [
            tuple(Dim(f"axis {axis} of output {position}") for axis in range(len(info.shape)))
            for position, info in enumerate(signature.outputs)
        ]
        for statement in plan.body:
            if isinstance(statement, Reserve) and statement.buffer in plan.output_buffers:
                position = plan.output_buffers[statement.buffer]
                body.append(SetSizes(output_dims[position], tuple(map(as_index, signature.outputs[position].shape))))
            body.append(statement)
        inherited = tuple(dim for dims in input_dims for dim in dims if dim is not None)
        whole = replace(plan, signature=replace(signature, inherited=inherited), body=tuple(body))
        layout = FrameLayout(whole)
        input_slots = [[None if dim is None else layout.dims[dim] for dim in dims] for dims in input_dims]
        return StandalonePlan(whole, layout, input_slots, [[layout.dims[dim] for dim in dims] for dims in output_dims])


def misfit_message(info: TensorInfo) -> str:
    return f"input '{info.name}' must have shape {list(info.shape)}"


class CFunction:
    """A function of a C interface, which returns a code at its first failure."""

    def __init__(self, module: Module, messages: Messages) -> None:
        self.code = Builder(module)
        self.messages = messages

    def fail_if(self, op: str, a: Value, b: Value, problem: str | Value) -> None:
        """`problem` is a code, or its name."""
        if isinstance(problem, str):
            problem = i32(self.messages.named[problem])
        self.code.branch(self.code.binary(f"icmp {op}", a, b), functools.partial(self.code.leave, problem))

    def pass_on(self, status: Value) -> None:
        self.fail_if("ne", status, i32(0), status)

    def new_frame(self, layout: FrameLayout, threads: Value) -> Value:
        """Return a frame on the stack, for a run on the library's own pool of threads."""
        code = self.code
        code.module.declarations |= dict.fromkeys(_POOL)
        frame = code.slots(layout.length)
        code.perform("llvm.memset.p0.i64", frame, Value("i8", "0"), i64(8 * layout.length), FALSE)
        code.store(threads, code.at(frame, Context.THREADS))
        code.store(Value("ptr", "@tw_pool"), code.at(frame, Context.POOL))
        code.store(Value("ptr", "@tw_parallel"), code.at(frame, Context.PARALLEL))
        code.store(code.offset(Value("ptr", "@zeros"), "i8", i64(abi.ZEROS_REACH)), code.at(frame, Context.ZEROS))
        return frame

    def product(self, a: Value, b: Value) -> Value:
        """Multiply unsigned numbers. A result that overflows is the largest there is."""
        return self.code.call("i64", "llvm.umul.fix.sat.i64", a, b, i32(0))
