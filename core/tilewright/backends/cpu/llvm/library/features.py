"""The function with which exported code makes sure of the extensions that it uses."""

import functools

from tilewright.backends.cpu.llvm.builder import NULL, TRUE, Builder, Module, Value, i32, i64
from tilewright.target import Target, extensions

_SYSTEM_SAVES = 1 << 27
_BEFORE = "this processor lacks"
_OLDER = {"x86_64": "cpu:x86-64-v2", "aarch64": "arm_cpu:cortex-a53", "arm": "arm_cpu:armv7"}


def emit_check(target: Target) -> str:
    """`ptr tw_missing()` gives a message that names those which this processor lacks, or null."""
    module = Module()
    family = extensions.family(target.triple)
    code = Builder(module)
    after = f"; export for an older one, such as {_OLDER.get(family)}"
    room = len(_BEFORE + after) + sum(len(name) + 1 for name in target.features) + 1
    module.functions.append(f"@missing = internal global [{room} x i8] zeroinitializer")
    text = code.alloca(f"[{room} x i8]", 8)
    kept = Value("ptr", "@missing")

    def append(words: str, function: str = "strcat") -> None:
        code.perform(function, text, module.string_constant(words), result="ptr")

    def keep() -> None:  # Threads may overlap here, and all write the same.
        code.leave(code.call("ptr", "strcpy", kept, text))

    if target.features:
        found = (_ask_x86 if family == "x86_64" else _ask_arm)(code, target)
        everything = TRUE
        append(_BEFORE, "strcpy")
        for name, is_there in found.items():
            code.branch(is_there, lambda: None, functools.partial(append, f" {name}"))
            everything = code.binary("and", everything, is_there)
        append(after)
        code.branch(everything, lambda: None, keep)
    code.finish("ptr @tw_missing()", NULL)
    return str(module)


def _has(code: Builder, word: Value, bits: int) -> Value:
    mask = Value(word.scalar, str(bits))
    return code.binary("icmp eq", code.binary("and", word, mask), mask)


def _ask_x86(code: Builder, target: Target) -> dict[str, Value]:
    @functools.cache
    def cpuid(leaf: int, subleaf: int) -> list[Value]:
        type_ = "{i32, i32, i32, i32}"
        registers = "={ax},={bx},={cx},={dx},{ax},{cx}"
        result = code.here(type_, 0, f'call {type_} asm "cpuid", "{registers}"(i32 {leaf}, i32 {subleaf})')
        return [code.here("i32", 0, f"extractvalue {result}, {n}") for n in range(4)]

    saved = code.pack([i32(0)])
    read = 'call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)'
    may_read = _has(code, cpuid(1, 0)[2], _SYSTEM_SAVES)
    code.branch(may_read, lambda: code.store(code.here("i32", 0, read), saved))
    state = code.load("i32", saved)
    found = {}
    for name in target.features:
        leaf, subleaf, register, bit, registers = extensions.X86[name]
        is_set = code.binary("and", _has(code, cpuid(leaf, subleaf)[register], 1 << bit), _has(code, state, registers))
        found[name] = code.binary("and", is_set, code.binary("icmp uge", cpuid(0, 0)[0], i32(leaf)))
    return found


def _ask_arm(code: Builder, target: Target) -> dict[str, Value]:
    family = extensions.family(target.triple)
    found = {}
    for name in target.features:
        if "apple" in target.triple:
            found[name] = _ask_macos(code, extensions.MACOS[name])
        else:
            (entry, bit) = extensions.ARM[family][name]
            word = "i32" if family == "arm" else "i64"
            found[name] = _has(code, code.call(word, "getauxval", Value(word, str(entry))), 1 << bit)
    return found


def _ask_macos(code: Builder, key: str) -> Value:
    answer = code.pack([i32(0)])
    size = code.pack([i64(4)])
    code.perform("sysctlbyname", code.module.string_constant(key), answer, size, NULL, i64(0), result="i32")
    return _has(code, code.load("i32", answer), 1)
