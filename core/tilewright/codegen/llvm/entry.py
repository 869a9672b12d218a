"""Each phase of the Plan as one native function, which calls kernels in turn until one reports a failure."""

import functools
from collections.abc import Sequence

from tilewright.codegen.llvm.builder import Builder, Module, Value, i64
from tilewright.codegen.llvm.indices import Indices
from tilewright.runtime import abi
from tilewright.runtime.plan import Launch, Place, Plan, Space

_STEPS_PER_FUNCTION = 64
"""LLVM's time grows faster than the length of a function."""
_PARAMETERS = "ptr %buffers, ptr %sizes, ptr %weights, ptr %arena, ptr %context"
_NOTE_TIME = f"""
define internal void @note_time(ptr %context, i64 %number) nounwind {{
  %times.at = getelementptr i64, ptr %context, i64 {abi.Context.TIMES}
  %times = load ptr, ptr %times.at
  %is_wanted = icmp ne ptr %times, null
  br i1 %is_wanted, label %note, label %done
note:
  %clock.at = getelementptr i64, ptr %context, i64 {abi.Context.CLOCK}
  %id.at = getelementptr i64, ptr %context, i64 {abi.Context.CLOCK_ID}
  %clock = load ptr, ptr %clock.at
  %id = load i32, ptr %id.at
  %time = getelementptr [2 x i64], ptr %times, i64 %number
  call i32 %clock(i32 %id, ptr %time)
  br label %done
done:
  ret void
}}
"""


def emit_entry(plan: Plan, *, can_be_timed: bool) -> str:
    module = Module(functions=[_NOTE_TIME] if can_be_timed else [])
    for number, phase in enumerate(plan.phases):
        code, name = Builder(module), f"{abi.ENTRY}{number}"
        for first in range(0, len(phase.steps), _STEPS_PER_FUNCTION):
            steps = phase.steps[first : first + _STEPS_PER_FUNCTION]
            _emit_steps(module, plan, f"{name}.{first}", steps, first, can_be_timed)
            failed = code.here("i64", 0, f"call i64 @{name}.{first}({_PARAMETERS})")
            _return_if(code, failed, failed)
        code.finish(f"i64 @{name}({_PARAMETERS})", i64(0))
    return str(module)


def _emit_steps(module: Module, plan: Plan, name: str, steps: Sequence[Launch], first: int, can_be_timed: bool) -> None:
    code = Builder(module)
    indices, context = Indices(code), Value("ptr", "%context")
    for position, dim in enumerate(plan.signature.dims):
        code.remember(dim, code.slot(Value("ptr", "%sizes"), position, "i64"))
    arguments = code.slots(max(len(step.arguments) for step in steps))
    sizes = code.slots(max(len(step.dims) for step in steps))

    def address(place: Place) -> Value:
        if place.space is Space.CALLER:
            return code.slot(Value("ptr", "%buffers"), place.position.const, "ptr")
        return code.offset(Value("ptr", f"%{place.space}"), "i8", indices.value(place.position))

    if can_be_timed and not first:
        code.line(f"call void @note_time({context}, i64 0)")
    for number, step in enumerate(steps, start=first + 1):
        code.pack([*map(address, step.arguments)], arguments)
        code.pack([*map(indices.value, step.dims)], sizes)
        code.perform(step.kernel, arguments, sizes, address(Place(Space.ARENA, step.workspace)), context)
        if can_be_timed:
            code.line(f"call void @note_time({context}, i64 {number})")
        if step.sites:
            status = code.load("i64", code.at(context, abi.Context.STATUS))
            _return_if(code, status, i64(number))
    code.finish(f"internal i64 @{name}({_PARAMETERS})", i64(0))


def _return_if(code: Builder, flag: Value, result: Value) -> None:
    code.branch(code.binary("icmp ne", flag, i64(0)), functools.partial(code.leave, result))
