"""A kernel library's object file: its kernels, the table that finds them by name, and the checks before each call."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.backends.cpu.llvm.builder import FALSE, NULL, Module, Value, i32, i64
from tilewright.backends.cpu.llvm.library import objects
from tilewright.backends.cpu.llvm.library.checking import Checking
from tilewright.backends.cpu.llvm.library.support import GENERAL, Messages, most_bytes, with_support
from tilewright.lower.buffers import ALIGNMENT
from tilewright.runtime import abi
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.plan import Plan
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


class Entry(NamedTuple):
    """The artifact takes data, weights and perhaps a bias. Its sizes are batch, channels, height, width and filters."""

    fields: Sequence[str | int]
    """What the table says of it, the name first."""
    artifact: Artifact


# A row of the table has the fields that the header shows, and then the kernel's `measure`.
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
_OK, _ROW, _GIVEN = i32(0), Value("ptr", "%kernel"), Value("ptr", "%sizes")
_ARENA, _SLICE, _ENTRY, _CONSTANTS, _HAS_BIAS, _STRAY_BITS = range(4, 10)
"""`i32 measure(sizes, record)` checks the sizes, and fills in the output's shape and then these."""


def library_object(name: str, entries: Sequence[Entry], target: Target) -> bytes:
    """The entries are sorted by name."""
    module, messages, rows = Module(), Messages(PROBLEMS, "library"), []
    codes: dict[str, str] = {}
    for number, (fields, artifact) in enumerate(entries):
        _add_code(codes, artifact.code, number)
        constants = module.bytes_constant(artifact.weights.joined().tobytes(), 64)
        _Measure(module, messages).emit(number, artifact.plan, constants, most_bytes(target))
        cells = [module.string_constant(x) if isinstance(x, str) else i32(x) for x in fields]
        rows.append([*cells, Value("ptr", f"@measure{number}")])
    row = f"{{{', '.join(cell.type for cell in rows[0])}}}"
    listed = ", ".join(f"{row} {{{', '.join(map(str, cells))}}}" for cells in rows)
    module.functions.append(f"@table = constant [{len(rows)} x {row}] [{listed}]")
    measure_at = f"getelementptr {row}, {_ROW}, i32 0, i32 {len(rows[0]) - 1}"
    for emit in (_Call.output_shape, _Call.workspace, _Call.run):
        emit(_Call(module, messages, measure_at, target), name)
    plain = [str(module), with_support(_SOURCE, name, messages, target, ROW=row, COUNT=len(rows))]
    kernels = [text.replace("@SELF(", f"@{symbol}(") for text, symbol in codes.items()]
    return objects.one_object(plain, kernels, {f"{name}_{function}" for function in FUNCTIONS}, target)


def _add_code(codes: dict[str, str], modules: Mapping[str, bytes], number: int) -> None:
    """`codes` gives each distinct module a symbol, so that variants share the pool and their common kernels."""
    texts = {name: code.decode() for name, code in modules.items()}
    entry = texts.pop(abi.ENTRY).replace(f"@{abi.ENTRY}0(", "@SELF(")
    symbols = {
        name: codes.setdefault(text.replace(f"@{name}(", "@SELF("), f"shared{len(codes)}")
        for name, text in texts.items()
    }
    entry = re.sub(r"(?<=@)\w+(?=\()", lambda found: symbols.get(found[0], found[0]), entry)
    declared, define, rest = entry.partition("define")  # Two of its kernels may now be one, to be declared once.
    codes["\n".join([f"; {number}", *dict.fromkeys(declared.splitlines()), define + rest])] = f"entry{number}"


class _Measure(Checking):
    def emit(self, number: int, plan: Plan, constants: Value, most: int) -> None:
        code, signature, (phase,) = self.code, plan.signature, plan.phases
        assert not any(step.sites for step in phase.steps)
        sizes = [code.slot(_GIVEN, n, "i64") for n in range(_SIZES)]
        for size in sizes:
            self.fail_if("uge", code.binary("sub", size, i64(1)), i64(2**31 - 1), "BAD_SIZE")
        for dim, size in zip(signature.dims, sizes, strict=False):
            code.remember(dim, size)
        (output,) = signature.outputs
        self.fail_if("ne", sizes[-1], self.size(output.shape[1]), "BAD_FILTERS")
        for check in signature.checks:
            self.require(check.condition, "NO_OUTPUT")
        for info in (*signature.inputs, output):
            self.fail_if("ugt", self.bytes(info, "TOO_LARGE"), i64(most), "TOO_LARGE")
        scratch = [self.bounded(size, "TOO_LARGE") for size in (phase.arena_bytes, phase.worker_bytes)]
        code.module.declarations[f"declare i64 @entry{number}(ptr, ptr, ptr, ptr, ptr)"] = None
        fixed = Value("ptr", f"@entry{number}"), constants, i64(len(signature.inputs) - 2), i64(output.dtype.bytes - 1)
        code.pack([*map(self.size, output.shape), *scratch, *fixed], Value("ptr", "%record"))
        code.finish(f"i32 @measure{number}({_GIVEN}, ptr %record)", _OK)


class _Call(Checking):
    """One of the public functions that take a kernel and its sizes."""

    def __init__(self, module: Module, messages: Messages, measure_at: str, target: Target) -> None:
        super().__init__(module, messages)
        self.most_bytes, self.record = most_bytes(target), self.code.slots(_STRAY_BITS + 1)
        self.fail_if("eq", _ROW, NULL, "NO_KERNEL")
        self.fail_if("eq", _GIVEN, NULL, "BAD_ARGUMENT")
        measure = self.code.load("ptr", self.code.here("ptr", 0, measure_at))
        self.pass_on(self.code.here("i32", 0, f"call i32 {measure.ref}({_GIVEN}, {self.record})"))

    def finish(self, function: str, parameters: str) -> None:
        self.code.finish(f"i32 @{function}({_ROW}, {_GIVEN}, {parameters})", _OK)

    def output_shape(self, name: str) -> None:
        self.fail_if("eq", shape := Value("ptr", "%shape"), NULL, "BAD_ARGUMENT")
        self.code.pack([self.code.slot(self.record, axis, "i64") for axis in range(4)], shape)
        self.finish(f"{name}_output_shape", str(shape))

    def workspace(self, name: str) -> None:
        self.fail_if("eq", result := Value("ptr", "%bytes"), NULL, "BAD_ARGUMENT")
        self.code.store(self.needs()[1], result)
        self.finish(f"{name}_workspace", f"i32 %threads, {result}")

    def needs(self) -> tuple[Value, Value]:
        """The threads, and the bytes of workspace, with some to spare for aligning it."""
        code = self.code
        threads = code.convert("sext", Value("i32", "%threads"), "i64")
        self.fail_if("uge", code.binary("sub", threads, i64(1)), i64(abi.MAX_THREADS), "BAD_ARGUMENT")
        arena, each = (code.slot(self.record, field, "i64") for field in (_ARENA, _SLICE))
        total = code.binary("add", code.binary("add", arena, code.binary("mul", each, threads)), i64(ALIGNMENT))
        self.fail_if("ugt", total, i64(self.most_bytes), "TOO_LARGE")
        return threads, total

    def run(self, name: str) -> None:
        code, record, (threads, needed) = self.code, self.record, self.needs()
        pointers = [Value("ptr", f"%{part}") for part in ("input", "weights", "bias", "output", "workspace")]
        data, weights, bias, output, given = pointers
        has_bias = code.binary("icmp ne", code.slot(record, _HAS_BIAS, "i64"), i64(0))
        buffers = [data, weights, code.select(has_bias, bias, output), output]
        for buffer in buffers:
            self.fail_if("eq", buffer, NULL, "BAD_ARGUMENT")
            stray = code.binary("and", code.convert("ptrtoint", buffer, "i64"), code.slot(record, _STRAY_BITS, "i64"))
            self.fail_if("ne", stray, i64(0), "BAD_ARGUMENT")
        self.fail_if("ne", code.select(has_bias, NULL, bias), NULL, "UNWANTED_BIAS")
        is_absent = code.binary("icmp eq", given, NULL)
        self.fail_if("slt", code.select(is_absent, needed, Value("i64", "%bytes")), needed, "SMALL_WORKSPACE")
        self.fail_if("eq", code.call("i1", "tw_suits"), FALSE, "WRONG_PROCESSOR")
        has_helpers = code.binary("icmp ne", threads, i64(1))
        code.branch(has_helpers, lambda: self.pass_on(code.call("i32", "tw_threads", threads)))

        own = code.pack([NULL])
        code.branch(is_absent, lambda: code.store(code.call("ptr", "tw_allocate", needed), own))
        memory = code.select(is_absent, allocated := code.load("ptr", own), given)
        self.fail_if("eq", memory, NULL, "NO_MEMORY")
        negated = code.binary("sub", i64(0), code.convert("ptrtoint", memory, "i64"))
        arena = code.offset(memory, "i8", code.binary("and", negated, i64(ALIGNMENT - 1)))
        context = self.context(threads, arena, *(code.slot(record, field, "i64") for field in (_ARENA, _SLICE)))
        arguments = code.pack(buffers), _GIVEN, code.slot(record, _CONSTANTS, "ptr"), arena, context
        code.line(f"call i64 {code.slot(record, _ENTRY, 'ptr').ref}({', '.join(map(str, arguments))})")
        code.perform("free", allocated)
        self.finish(f"{name}_run", f"{', '.join(map(str, pointers))}, i64 %bytes, i32 %threads")
