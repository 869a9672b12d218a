"""An export's `run`: all that Python does around the Plan's phases, as native code.

It checks the inputs' shapes. Then, for each phase, it makes the checks that the sizes so far can decide, finds room for
the outputs and the arena, and calls the phase.
"""

import functools

from tilewright.backends.cpu.llvm.builder import NULL, Module, Value, i32, i64
from tilewright.backends.cpu.llvm.library.checking import Checking
from tilewright.backends.cpu.llvm.library.support import Messages
from tilewright.ir.index import Dim, Named, as_index
from tilewright.ir.tensor import Check
from tilewright.runtime import abi
from tilewright.runtime.plan import Plan, TensorInfo

DATA, BYTES, RANK, SHAPE = range(4)
_WEIGHTS, _THREADS = range(2)
_LARGEST_SIZE = 2**40
_MODEL, INPUTS, _OUTPUTS, _COUNTS = (Value("ptr", f"%{name}") for name in ("model", "inputs", "outputs", "counts"))
PARAMETERS = f"{_MODEL}, {INPUTS}, {_OUTPUTS}, {_COUNTS}"


def emit_run(plan: Plan, name: str, messages: Messages) -> str:
    module = Module()
    Run(module, plan, messages).emit_steps()
    Run(module, plan, messages).emit_wrapper(name)
    return str(module)


class Run(Checking):
    def __init__(self, module: Module, plan: Plan, messages: Messages, words: int | None = None) -> None:
        """`words` is the distance from one tensor to the next, if that is not as in the C interface."""
        super().__init__(module, messages)
        self.plan, self.signature, self.words = plan, plan.signature, words or SHAPE + abi.tensor_rank(plan.signature)

    def field(self, tensors: Value, number: int, field: int) -> Value:
        return self.code.at(tensors, number * self.words + field)

    def emit_wrapper(self, name: str) -> None:
        """Each run has its own arena, so that runs may overlap. After a failure it frees the outputs it allocated."""
        code, count = self.code, len(self.signature.outputs)
        for pointer, is_used in ((_MODEL, True), (INPUTS, self.signature.inputs), (_OUTPUTS, count)):
            if is_used:
                self.fail_if("eq", pointer, NULL, "BAD_ARGUMENT")
        given = [code.load("ptr", self.field(_OUTPUTS, n, DATA)) for n in range(count)]
        arena = code.pack([NULL])
        result = code.here("i32", 0, f"call i32 @steps({PARAMETERS}, {arena})")
        code.perform("tw_give", code.load("ptr", arena))

        def release(number: int) -> None:
            code.perform("free", code.load("ptr", self.field(_OUTPUTS, number, DATA)))
            code.store(NULL, self.field(_OUTPUTS, number, DATA))

        for number, data in enumerate(given):
            is_ours = code.binary("and", code.binary("icmp eq", data, NULL), code.binary("icmp ne", result, i32(0)))
            code.branch(is_ours, functools.partial(release, number))
        code.finish(f"i32 @{name}_run({PARAMETERS})", result)

    def emit_steps(self, prefix: str = "") -> None:
        code, signature = self.code, self.signature
        sizes, buffers = code.slots(len(signature.dims)), code.slots(len(signature.inputs + signature.outputs))
        self.read_inputs(buffers)
        known = [dim for dim in signature.dims if dim in code.known]
        code.pack([code.known[dim] for dim in known], sizes)
        threads, in_use = code.slot(_MODEL, _THREADS, "i64"), i64(0)
        self.pass_on(code.call("i32", "tw_threads", threads))
        checks: list[list[Check]] = [[] for _ in self.plan.phases]
        for check in signature.checks:
            checks[signature.phase_of(check.condition.uses)].append(check)
        outputs = dict(enumerate(signature.outputs))
        for number, phase in enumerate(self.plan.phases):
            if number:
                known.append(self.read_count(number - 1, code.at(sizes, len(known))))
            for check in checks[number]:
                self.require(check.condition, check.message)
            for position, info in list(outputs.items()):
                if all(signature.phase_of(as_index(size).uses) <= number for size in info.shape):
                    data = self.find_room(position, outputs.pop(position))
                    code.store(data, code.at(buffers, len(signature.inputs) + position))

            shared, each = (self.bounded(size, "NO_MEMORY") for size in (phase.arena_bytes, phase.worker_bytes))
            total = code.binary("add", shared, code.binary("mul", each, threads))
            arena, in_use = code.call("ptr", "tw_reserve", Value("ptr", "%arena"), total, in_use), shared
            self.fail_if("eq", arena, NULL, "NO_MEMORY")
            context = self.context(threads, arena, shared, each)
            weights = code.slot(_MODEL, _WEIGHTS, "ptr")
            failed = code.call("i64", f"{prefix}{abi.ENTRY}{number}", buffers, sizes, weights, arena, context)
            site = code.convert("trunc", code.load("i64", context), "i32")
            for position, step in enumerate(phase.steps, start=1):
                if codes := [self.messages.code(f"{step.label}: {message}") for message in step.sites]:
                    self.fail_if("eq", failed, i64(position), code.binary("add", site, i32(codes[0] - 1)))
        code.finish(f"i32 @{prefix}steps({PARAMETERS}, ptr %arena)", i32(0))

    def read_inputs(self, buffers: Value) -> None:
        code, shapes = self.code, []
        for number, info in enumerate(self.signature.inputs):
            misfit = i32(self.messages.code(f"input '{info.name}' must have shape {list(info.shape)}"))
            self.fail_if("ne", code.load("i64", self.field(INPUTS, number, RANK)), i64(len(info.shape)), misfit)
            for axis, size in enumerate(map(as_index, info.shape)):
                shapes.append((size, actual := code.load("i64", self.field(INPUTS, number, SHAPE + axis)), misfit))
                self.fail_if("ugt", actual, i64(_LARGEST_SIZE), misfit)
                if isinstance(size.atom, Dim) and not isinstance(size.atom, Named) and size.atom not in code.known:
                    code.remember(size.atom, actual)
        for size, actual, misfit in shapes:
            self.fail_if("ne", actual, self.indices.value(size), misfit)
        for number, info in enumerate(self.signature.inputs):
            data = code.load("ptr", self.field(INPUTS, number, DATA))
            room = code.load("i64", self.field(INPUTS, number, BYTES))
            self._require_room(f"input '{info.name}'", info, data, room, self.bytes(info, "NO_MEMORY"))
            code.store(data, code.at(buffers, number))

    def _require_room(self, what: str, info: TensorInfo, data: Value, size: Value, needed: Value) -> None:
        code = self.code
        self.fail_if("slt", size, needed, f"{what} has too few bytes for {info.dtype}{list(info.shape)}")
        stray = code.binary("and", code.convert("ptrtoint", data, "i64"), i64(info.dtype.bytes - 1))
        is_bad = code.binary("or", code.binary("icmp eq", data, NULL), code.binary("icmp ne", stray, i64(0)))
        self.fail_if("ne", code.select(is_bad, needed, i64(0)), i64(0), f"the data of {what} is null or misaligned")

    def find_room(self, number: int, info: TensorInfo) -> Value:
        """The shape is filled in first, so that a caller whose buffer is too small can see what it takes."""
        code, needed = self.code, self.bytes(info, "NO_MEMORY")
        data_at, bytes_at = (self.field(_OUTPUTS, number, n) for n in (DATA, BYTES))
        code.pack([i64(len(info.shape)), *map(self.size, info.shape)], self.field(_OUTPUTS, number, RANK))

        def allocate() -> None:
            code.pack([data := code.call("ptr", "tw_allocate", needed), needed], data_at)
            self.fail_if("eq", data, NULL, "NO_MEMORY")

        code.branch(code.binary("icmp eq", code.load("ptr", data_at), NULL), allocate)
        data = code.load("ptr", data_at)
        self._require_room(f"output '{info.name}'", info, data, code.load("i64", bytes_at), needed)
        return data

    def read_count(self, number: int, address: Value) -> Dim:
        code, (dim, message) = self.code, self.signature.counted[number]
        self.fail_if("slt", count := code.remember(dim, code.load("i64", address)), i64(0), message)
        self.fail_if("sgt", count, i64(_LARGEST_SIZE), "NO_MEMORY")
        slot = code.at(_COUNTS, number)
        code.branch(code.binary("icmp ne", _COUNTS, NULL), lambda: code.store(count, slot))
        return dim
