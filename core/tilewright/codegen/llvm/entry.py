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


def emit_entry(plan: Plan) -> str:
    module = Module()
    for number, phase in enumerate(plan.phases):
        code, name = Builder(module), f"{abi.ENTRY}{number}"
        for first in range(0, len(phase.steps), _STEPS_PER_FUNCTION):
            _emit_steps(module, plan, f"{name}.{first}", phase.steps[first : first + _STEPS_PER_FUNCTION], first)
            failed = code.here("i64", 0, f"call i64 @{name}.{first}({_PARAMETERS})")
            _return_if(code, failed, failed)
        code.line("ret i64 0")
        code.finish(f"i64 @{name}({_PARAMETERS})")
    return str(module)


def _emit_steps(module: Module, plan: Plan, name: str, steps: Sequence[Launch], first: int) -> None:
    code = Builder(module)
    indices, context = Indices(code), Value("ptr", "%context")
    for position, dim in enumerate(plan.signature.dims):
        code.remember(dim, code.slot(Value("ptr", "%sizes"), position, "i64"))
    arguments = code.alloca(f"[{max(len(step.arguments) for step in steps)} x i64]", 8)
    sizes = code.alloca(f"[{max(len(step.dims) for step in steps)} x i64]", 8)

    def address(place: Place) -> Value:
        if place.space is Space.CALLER:
            return code.slot(Value("ptr", "%buffers"), place.position.const, "ptr")
        return code.offset(Value("ptr", f"%{place.space}"), "i8", indices.value(place.position))

    def launch(step: Launch) -> None:
        code.pack([*map(address, step.arguments)], arguments)
        code.pack([*map(indices.value, step.dims)], sizes)
        workspace = address(Place(Space.ARENA, step.workspace))
        code.line(code.call_text("void", step.kernel, arguments, sizes, workspace, context))

    for number, step in enumerate(steps, start=first + 1):
        launch(step)
        if step.sites:
            status = code.here("i64", 0, f"load i64, {code.offset(context, 'i64', i64(abi.Context.STATUS))}")
            _return_if(code, status, i64(number))
    code.line("ret i64 0")
    code.finish(f"internal i64 @{name}({_PARAMETERS})")


def _return_if(code: Builder, flag: Value, result: Value) -> None:
    code.branch(code.binary("icmp ne", flag, i64(0)), functools.partial(code.leave, result))
