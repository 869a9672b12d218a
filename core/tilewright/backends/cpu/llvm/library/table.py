"""A kernel library's object file: its kernels, the table that finds them by name, and the checks before each call."""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.backends.cpu.llvm.builder import FALSE, NULL, Module, Value, i32, i64
from tilewright.backends.cpu.llvm.entry import emit_plan
from tilewright.backends.cpu.llvm.indices import Indices
from tilewright.backends.cpu.llvm.library import objects
from tilewright.backends.cpu.llvm.library.calling import CFunction, StandalonePlan
from tilewright.backends.cpu.llvm.library.support import GENERAL, Messages, most_bytes, with_support
from tilewright.ir.index import as_index
from tilewright.lower.buffers import ALIGNMENT
from tilewright.runtime import abi
from tilewright.runtime.abi import BufferRecord, Context, RunOutcome
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.failures import TOO_LARGE
from tilewright.target import Target

FUNCTIONS = ("find", "at", "output_shape", "workspace", "run", "stop", "message")
PROBLEMS = {
    "OK": GENERAL["OK"],
    "NO_KERNEL": "the kernel is null; the library has only the variants that its header lists",
    "BAD_ARGUMENT": f"a pointer is null or misaligned, or the number of threads is not from 1 to {abi.MAX_THREADS}",
    "UNWANTED_BIAS": "this kernel adds no bias; pass null, or find the variant that does",
    "BAD_SIZE": "batch, channels, height, width and filters must each be from 1 to 2147483647",
    "BAD_FILTERS": "a depthwise kernel's filters must be its channels times its multiplier",
    "NO_OUTPUT": "the output would be empty: the window is larger than the padded input, or the pads crop all of it",
    "TOO_LARGE": "a tensor or the workspace would be too large for this machine's addresses; use smaller sizes",
    "SMALL_WORKSPACE": "the workspace is too small; ask for its size with the same kernel, sizes and threads",
    **{name: GENERAL[name] for name in ("WRONG_PROCESSOR", "NO_MEMORY", "NO_THREADS")},
}
_SIZES = 5


class LibraryEntry(NamedTuple):
    """The artifact takes data, weights and perhaps a bias. Its sizes are batch, channels, height, width and filters."""

    fields: Sequence[str | int]
    """What the table says of it, the name first."""
    artifact: Artifact


# A row of the table has the fields that the header shows, and then the kernel's function from `_KernelFunction`.
_SOURCE = """
declare i32 @strcmp(ptr, ptr)

%row = type $ROW
@table = external constant [$COUNT x %row]
@suits = global i32 0

define ptr @${name}_at(i32 %number) nounwind {
  %row = getelementptr %row, ptr @table, i32 %number
  %is_inside = icmp ult i32 %number, $COUNT
  %result = select i1 %is_inside, ptr %row, ptr null
  ret ptr %result
}

; The table is sorted by name.
define ptr @${name}_find(ptr %name) nounwind {
entry:
  %is_null = icmp eq ptr %name, null
  br i1 %is_null, label %absent, label %test
test:
  %low = phi i32 [0, %entry], [%new.low, %narrow]
  %high = phi i32 [$COUNT, %entry], [%new.high, %narrow]
  %is_empty = icmp eq i32 %low, %high
  br i1 %is_empty, label %absent, label %compare
compare:
  %sum = add i32 %low, %high
  %middle = lshr i32 %sum, 1
  %row = getelementptr %row, ptr @table, i32 %middle
  %listed = load ptr, ptr %row
  %order = call i32 @strcmp(ptr %name, ptr %listed)
  %is_same = icmp eq i32 %order, 0
  br i1 %is_same, label %found, label %narrow
narrow:
  %is_before = icmp slt i32 %order, 0
  %above = add i32 %middle, 1
  %new.low = select i1 %is_before, i32 %low, i32 %above
  %new.high = select i1 %is_before, i32 %middle, i32 %high
  br label %test
found:
  ret ptr %row
absent:
  ret ptr null
}

define internal void @shut_down(i32 %self) nounwind {
  call void @stop_workers()
  ret void
}

define void @${name}_stop() nounwind {
  call i32 @lock(i64 $FOR_EVER)
  call void @stop_workers()
  call void @unlock()
  ret void
}

; Asking the processor is slow, so a good answer is kept.
define i1 @tw_suits() nounwind {
entry:
  %kept = load atomic i32, ptr @suits monotonic, align 4
  %is_kept = icmp ne i32 %kept, 0
  br i1 %is_kept, label %yes, label %ask
ask:
  %missing = call ptr @tw_missing()
  %lacks = icmp ne ptr %missing, null
  br i1 %lacks, label %no, label %keep
keep:
  store atomic i32 1, ptr @suits monotonic, align 4
  br label %yes
yes:
  ret i1 true
no:
  ret i1 false
}
"""
_OK = i32(0)
_ROW = Value("ptr", "%kernel")
_GIVEN = Value("ptr", "%sizes")
_JOB = Value("ptr", "%job")
_OUTPUT_RANK = 4


class _Job(enum.IntEnum):
    """The slots by which the public functions talk to a kernel's own. They fill those up to `OUTPUT`."""

    THREADS = 0
    ARENA = 1
    """With null, the kernel does not run, and only fills in the slots from `ARENA_BYTES` on."""
    INPUT = 2
    WEIGHTS = 3
    BIAS = 4
    OUTPUT = 5
    ARENA_BYTES = 6
    HAS_BIAS = 7
    STRAY_BITS = 8
    """The bits that are zero in the address of an aligned element."""
    SHAPE = 9


def library_object(name: str, entries: Sequence[LibraryEntry], target: Target) -> bytes:
    """The entries are sorted by name."""
    module = Module()
    messages = Messages(PROBLEMS, "library")
    symbols: dict[str, str] = {}
    """Variants share the kernels that they have in common. The key is a kernel's code under a neutral name."""
    plans = []
    rows = []
    for number, (fields, artifact) in enumerate(entries):
        own_symbols = {}
        for kernel in dict.fromkeys(launch.kernel for launch in artifact.plan.launches):
            text = objects.renamed(artifact.code[kernel].decode(), kernel, "kernel", target)
            own_symbols[kernel] = symbols.setdefault(text, f"shared{len(symbols)}")
        standalone = StandalonePlan.of(artifact.plan)
        plans.append(emit_plan(standalone.plan, target, f"plan{number}", own_symbols))
        constants = module.bytes_constant(artifact.weights.joined().tobytes(), 64)
        _KernelFunction(module, messages).emit(number, standalone, constants, most_bytes(target))
        cells = [module.string_constant(x) if isinstance(x, str) else i32(x) for x in fields]
        rows.append([*cells, Value("ptr", f"@variant{number}")])
    row = f"{{{', '.join(cell.type for cell in rows[0])}}}"
    listed = ", ".join(f"{row} {{{', '.join(map(str, cells))}}}" for cells in rows)
    module.functions.append(f"@table = constant [{len(rows)} x {row}] [{listed}]")
    function_at = f"getelementptr {row}, {_ROW}, i32 0, i32 {len(rows[0]) - 1}"
    for emit in (_PublicFunction.output_shape, _PublicFunction.workspace, _PublicFunction.run):
        emit(_PublicFunction(module, messages, function_at, target), name)
    modules = [
        str(module),
        with_support(_SOURCE, name, messages, target, ROW=row, COUNT=len(rows)),
        entries[0].artifact.code[abi.POOL_OBJECT].decode(),
        *plans,
        *(objects.renamed(text, "kernel", symbol, target) for text, symbol in symbols.items()),
    ]
    return objects.one_object(modules, {f"{name}_{function}" for function in FUNCTIONS}, target)


class _KernelFunction(CFunction):
    """`i32 variant(sizes, job)` puts a job in a frame and calls the Plan. With no arena, that stops to ask for one."""

    def emit(self, number: int, standalone: StandalonePlan, constants: Value, most: int) -> None:
        code = self.code
        layout = standalone.layout
        signature = standalone.plan.signature
        assert len(standalone.plan.phases) == 1
        assert not any(launch.sites for launch in standalone.plan.launches)
        sizes = [code.slot(_GIVEN, n, "i64") for n in range(_SIZES)]
        for size in sizes:
            self.fail_if("uge", code.binary("sub", size, i64(1)), i64(2**31 - 1), "BAD_SIZE")
        shown = dict.fromkeys(dim for info in signature.inputs for _, dim in info.open_axes)
        for dim, size in zip(shown, sizes, strict=False):
            code.remember(dim, size)
        indices = Indices(code)  # No axis is more than one of those sizes times a multiplier, so none overflows.
        (output,) = signature.outputs
        self.fail_if("ne", sizes[-1], indices.value(as_index(output.shape[1])), "BAD_FILTERS")

        frame = self.new_frame(layout, code.slot(_JOB, _Job.THREADS, "i64"))
        shapes = [[indices.value(as_index(size)) for size in info.shape] for info in signature.inputs]
        for position, (shape, slots) in enumerate(zip(shapes, standalone.input_slots, strict=True)):
            data = code.slot(_JOB, _Job.INPUT + position, "ptr")
            code.store(data, code.at(frame, layout.first_input + len(BufferRecord) * position))
            for size, slot in zip(shape, slots, strict=True):
                if slot is not None:
                    code.store(size, code.at(frame, slot))
        code.store(constants, code.at(frame, layout.weights))
        code.store(code.slot(_JOB, _Job.OUTPUT, "ptr"), code.at(frame, layout.first_output))
        code.pack([code.slot(_JOB, _Job.ARENA, "ptr"), i64(most)], code.at(frame, layout.arena))

        outcome = code.call("i64", f"plan{number}", frame)
        self.fail_if("eq", outcome, i64(RunOutcome.DONE), _OK)
        self.fail_if("eq", outcome, i64(TOO_LARGE), "TOO_LARGE")
        self.fail_if("sgt", outcome, i64(0), "NO_OUTPUT")
        shapes.append([code.load("i64", code.at(frame, slot)) for slot in standalone.output_slots[0]])
        for info, shape in zip((*signature.inputs, output), shapes, strict=True):
            self.fail_if("ugt", functools.reduce(self.product, shape, i64(info.dtype.bytes)), i64(most), "TOO_LARGE")
        arena_bytes = code.load("i64", code.at(frame, Context.WANTED_BYTES))
        facts = [arena_bytes, i64(len(signature.inputs) - 2), i64(output.dtype.bytes - 1), *shapes[-1]]
        code.pack(facts, code.at(_JOB, _Job.ARENA_BYTES))
        code.finish(f"i32 @variant{number}({_GIVEN}, {_JOB})", _OK)


class _PublicFunction(CFunction):
    """One of the public functions that take a kernel and its sizes."""

    def __init__(self, module: Module, messages: Messages, function_at: str, target: Target) -> None:
        super().__init__(module, messages)
        self._most_bytes = most_bytes(target)
        self._job = self.code.slots(_Job.SHAPE + _OUTPUT_RANK)
        self.fail_if("eq", _ROW, NULL, "NO_KERNEL")
        self.fail_if("eq", _GIVEN, NULL, "BAD_ARGUMENT")
        self._function = self.code.load("ptr", self.code.here("ptr", 0, function_at))

    def _call(self, threads: Value, arena: Value, tensors: Sequence[Value]) -> Value:
        self.code.pack([threads, arena, *tensors], self._job)
        return self.code.here("i32", 0, f"call i32 {self._function.ref}({_GIVEN}, {self._job})")

    def _measure(self, threads: Value) -> None:
        """Check the sizes, and fill in the job's facts. The tensors are not touched, so any address will do."""
        self.pass_on(self._call(threads, NULL, [self._job] * 4))

    def _fact(self, slot: int) -> Value:
        return self.code.load("i64", self.code.at(self._job, slot))

    def _finish(self, function: str, parameters: str) -> None:
        self.code.finish(f"i32 @{function}({_ROW}, {_GIVEN}, {parameters})", _OK)

    def output_shape(self, name: str) -> None:
        shape = Value("ptr", "%shape")
        self._measure(i64(1))
        self.fail_if("eq", shape, NULL, "BAD_ARGUMENT")
        self.code.pack([self._fact(_Job.SHAPE + axis) for axis in range(_OUTPUT_RANK)], shape)
        self._finish(f"{name}_output_shape", str(shape))

    def workspace(self, name: str) -> None:
        result = Value("ptr", "%bytes")
        _, needed = self._needs()
        self.fail_if("eq", result, NULL, "BAD_ARGUMENT")
        self.code.store(needed, result)
        self._finish(f"{name}_workspace", f"i32 %threads, {result}")

    def _needs(self) -> tuple[Value, Value]:
        """Return the number of threads, and the bytes of workspace, with some to spare for aligning it."""
        code = self.code
        threads = code.convert("sext", Value("i32", "%threads"), "i64")
        self.fail_if("uge", code.binary("sub", threads, i64(1)), i64(abi.MAX_THREADS), "BAD_ARGUMENT")
        self._measure(threads)
        total = code.binary("add", self._fact(_Job.ARENA_BYTES), i64(ALIGNMENT))
        self.fail_if("ugt", total, i64(self._most_bytes), "TOO_LARGE")
        return threads, total

    def run(self, name: str) -> None:
        code = self.code
        threads, needed = self._needs()
        pointers = [Value("ptr", f"%{part}") for part in ("input", "weights", "bias", "output", "workspace")]
        data, weights, bias, output, given = pointers
        has_bias = code.binary("icmp ne", self._fact(_Job.HAS_BIAS), i64(0))
        tensors = [data, weights, code.select(has_bias, bias, output), output]
        for tensor in tensors:
            self.fail_if("eq", tensor, NULL, "BAD_ARGUMENT")
            stray = code.binary("and", code.convert("ptrtoint", tensor, "i64"), self._fact(_Job.STRAY_BITS))
            self.fail_if("ne", stray, i64(0), "BAD_ARGUMENT")
        self.fail_if("ne", code.select(has_bias, NULL, bias), NULL, "UNWANTED_BIAS")
        is_absent = code.binary("icmp eq", given, NULL)
        self.fail_if("slt", code.select(is_absent, needed, Value("i64", "%bytes")), needed, "SMALL_WORKSPACE")
        self.fail_if("eq", code.call("i1", "tw_suits"), FALSE, "WRONG_PROCESSOR")
        has_helpers = code.binary("icmp ne", threads, i64(1))
        code.branch(has_helpers, lambda: self.pass_on(code.call("i32", "tw_threads", threads)))

        own = code.pack([NULL])
        code.branch(is_absent, lambda: code.store(code.call("ptr", "tw_allocate", needed), own))
        allocated = code.load("ptr", own)
        memory = code.select(is_absent, allocated, given)
        self.fail_if("eq", memory, NULL, "NO_MEMORY")
        negated = code.binary("sub", i64(0), code.convert("ptrtoint", memory, "i64"))
        status = self._call(
            threads, code.offset(memory, "i8", code.binary("and", negated, i64(ALIGNMENT - 1))), tensors
        )
        code.perform("free", allocated)
        self.pass_on(status)
        self._finish(f"{name}_run", f"{', '.join(map(str, pointers))}, i64 %bytes, i32 %threads")
