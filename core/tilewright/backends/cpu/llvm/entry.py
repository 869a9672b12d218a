"""Each phase of the Plan as one native function, which calls kernels in turn until one reports a failure."""

import functools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewright.backends.cpu.llvm.builder import Builder, Module, Value, i64
from tilewright.backends.cpu.llvm.indices import Indices
from tilewright.ir.index import Dim, Index, Named, definitions
from tilewright.runtime import abi
from tilewright.runtime.plan import Launch, Place, Plan, Space

_STEPS_PER_FUNCTION = 64
"""LLVM's time grows faster than the length of a function."""
_NAMED_PER_FUNCTION = 16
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
_NAMED = Value("ptr", "%named")


class _Slots(NamedTuple):
    """Where each size is kept: in the run's array, or in the phase's own array of named sizes."""

    given: Mapping[Dim, int]
    named: dict[Named, int]
    weights: Mapping[int, int] | None
    """The slot that has each weight's address, by its offset. None for an export, whose weights are one block."""

    def load(self, code: Builder, sizes: Iterable[Index], computed: Container[Named] = ()) -> None:
        """Make known all that these sizes use, but for the named sizes that this function works out."""
        dims = {used for size in sizes for used in size.uses if isinstance(used, Dim) and used not in computed}
        for dim in sorted(dims, key=lambda dim: dim.name):
            if isinstance(dim, Named):
                code.remember(dim, code.slot(_NAMED, self.named[dim], "i64"))
            else:
                code.remember(dim, code.slot(Value("ptr", "%sizes"), self.given[dim], "i64"))


def emit_entry(plan: Plan, *, is_export: bool) -> str:
    can_be_timed = not is_export
    weights = None if is_export else {offset: slot for slot, offset in enumerate(plan.weight_offsets())}
    module = Module(functions=[_NOTE_TIME] if can_be_timed else [])
    slots = _Slots({dim: position for position, dim in enumerate(plan.signature.dims)}, {}, weights)
    for number, phase in enumerate(plan.phases):
        code, name = Builder(module), f"{abi.ENTRY}{number}"
        named = definitions((used for size in _sizes_of(phase.steps) for used in size.uses), slots.named)
        for first in range(0, len(named), _NAMED_PER_FUNCTION):
            _emit_named(module, slots, named[first : first + _NAMED_PER_FUNCTION])
        arguments = f"{_PARAMETERS}, {code.slots(len(slots.named))}"
        if slots.named:
            code.line(f"call void @named{len(slots.named)}({arguments})")
        for first in range(0, len(phase.steps), _STEPS_PER_FUNCTION):
            steps = phase.steps[first : first + _STEPS_PER_FUNCTION]
            _emit_steps(module, slots, f"{name}.{first}", steps, first, can_be_timed)
            failed = code.here("i64", 0, f"call i64 @{name}.{first}({arguments})")
            _return_if(code, failed, failed)
        code.finish(f"i64 @{name}({_PARAMETERS})", i64(0))
    return str(module)


def _sizes_of(steps: Iterable[Launch]) -> Iterator[Index]:
    for step in steps:
        yield from (*step.dims, step.workspace, *(place.position for place in step.arguments))


def _emit_named(module: Module, slots: _Slots, sizes: Sequence[Named]) -> None:
    """Give slots to more named sizes. The function `namedN` fills the first N slots, for whichever phase calls it."""
    code = Builder(module)
    if slots.named:
        code.line(f"call void @named{len(slots.named)}({_PARAMETERS}, {_NAMED})")
    slots.load(code, (size.definition for size in sizes), computed=sizes)
    for size in sizes:
        slots.named[size] = len(slots.named)
        code.store(Indices(code).value(size.index), code.at(_NAMED, slots.named[size]))
    code.finish(f"internal void @named{len(slots.named)}({_PARAMETERS}, {_NAMED})")


def _emit_steps(
    module: Module, slots: _Slots, name: str, steps: Sequence[Launch], first: int, can_be_timed: bool
) -> None:
    code = Builder(module)
    indices, context = Indices(code), Value("ptr", "%context")
    slots.load(code, _sizes_of(steps))
    arguments = code.slots(max(len(step.arguments) for step in steps))
    sizes = code.slots(max(len(step.dims) for step in steps))

    def address(place: Place) -> Value:
        if place.space is Space.CALLER:
            return code.slot(Value("ptr", "%buffers"), place.position.const, "ptr")
        if place.space is Space.WEIGHTS and slots.weights is not None:
            return code.slot(Value("ptr", "%weights"), slots.weights[place.position.const], "ptr")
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
    code.finish(f"internal i64 @{name}({_PARAMETERS}, {_NAMED})", i64(0))


def _return_if(code: Builder, flag: Value, result: Value) -> None:
    code.branch(code.binary("icmp ne", flag, i64(0)), functools.partial(code.leave, result))
