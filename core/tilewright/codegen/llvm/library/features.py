"""The extensions that exported code may use, and the function with which it makes sure of them."""

from collections.abc import Sequence

from tilewright.codegen.llvm.builder import Builder, Module, Value
from tilewright.codegen.llvm.library.support import string_constant
from tilewright.target import Target

_AVX, _AVX512 = 0x6, 0xE6
# The leaf of `cpuid`, its register (eax to edx) and the bit; and what the system must save of the registers.
_X86 = {
    "sse3": (1, 2, 0, 0), "ssse3": (1, 2, 9, 0), "sse4.1": (1, 2, 19, 0), "sse4.2": (1, 2, 20, 0),
    "avx": (1, 2, 28, _AVX), "fma": (1, 2, 12, _AVX), "f16c": (1, 2, 29, _AVX), "avx2": (7, 1, 5, _AVX),
    "popcnt": (1, 2, 23, 0), "bmi": (7, 1, 3, 0), "bmi2": (7, 1, 8, 0),
    "avx512f": (7, 1, 16, _AVX512), "avx512dq": (7, 1, 17, _AVX512), "avx512bw": (7, 1, 30, _AVX512),
    "avx512vl": (7, 1, 31, _AVX512),
}  # fmt: skip
_SYSTEM_SAVES = 1 << 27
_BEFORE, _AFTER = "this processor lacks", "; export the model for an older one, such as cpu:x86-64-v2"


def checkable(target: Target) -> list[str]:
    """The target's extensions that can be checked for. The code is compiled for the plain processor and just these."""
    return [name for name in _X86 if f"+{name}" in target.features and target.triple.startswith("x86_64")]


def emit_check(needed: Sequence[str]) -> str:
    """`ptr tw_missing()` gives a message that names those which this processor lacks, or null."""
    module = Module()
    code, room = Builder(module), len(_BEFORE + _AFTER) + sum(len(name) + 2 for name in needed)
    module.functions.append(f"@missing = internal global [{room + 1} x i8] zeroinitializer")
    text, kept = code.alloca(f"[{room + 1} x i8]", 8), Value("ptr", "@missing")

    def append(words: str, function: str = "strcat") -> None:
        code.line(code.call_text("ptr", function, text, string_constant(module, words)))

    def cpuid(leaf: int) -> list[Value]:
        type_ = "{i32, i32, i32, i32}"
        call = f'call {type_} asm "cpuid", "={{ax}},={{bx}},={{cx}},={{dx}},{{ax}},{{cx}}"(i32 {leaf}, i32 0)'
        result = code.here(type_, 0, call)
        return [code.here("i32", 0, f"extractvalue {result}, {n}") for n in range(4)]

    def has(word: Value, bits: int) -> Value:
        return code.binary("icmp eq", code.binary("and", word, Value("i32", str(bits))), Value("i32", str(bits)))

    if needed:
        leaves, saved = {leaf: cpuid(leaf) for leaf in (0, 1, 7)}, code.pack([Value("i32", "0")])
        read = 'call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)'
        code.branch(has(leaves[1][2], _SYSTEM_SAVES), lambda: code.line(f"store {code.here('i32', 0, read)}, {saved}"))
        state, everything = code.here("i32", 0, f"load i32, {saved}"), Value("i1", "1")
        append(_BEFORE, "strcpy")
        for name in needed:
            leaf, register, bit, registers = _X86[name]
            is_there = code.binary("and", has(leaves[leaf][register], 1 << bit), has(state, registers))
            is_there = code.binary("and", is_there, code.binary("icmp uge", leaves[0][0], Value("i32", str(leaf))))
            code.branch(is_there, lambda: None, lambda name=name: append(f" {name}"))  # type: ignore[misc]
            everything = code.binary("and", everything, is_there)
        append(_AFTER)
        # Threads may overlap here, and all write the same.
        code.branch(
            everything,
            lambda: None,
            lambda: code.leave(code.here("ptr", 0, code.call_text("ptr", "strcpy", kept, text))),
        )
    code.line("ret ptr null")
    code.finish("ptr @tw_missing()")
    return str(module)
