"""Describes this machine's processor, or another that it can stand in for."""

import functools
import subprocess
import sys

from tilewright.dispatch.backend import Finding
from tilewright.errors import Error
from tilewright.runtime.jit import host_processor
from tilewright.runtime.options import Options
from tilewright.target import Target, host

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_LEVELS = {
    "x86-64": (),
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v4": (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
}

# LLVM has no call that lists a processor's features, and it aborts on a name that it does not know. So a child process
# compiles a wide multiply-add, and we read the answer off the registers that it uses.
_PROBE = """
import sys
import llvmlite.binding as llvm
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
module = llvm.parse_assembly('''define <16 x float> @f(<16 x float> %a) {
  %r = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %a, <16 x float> %a, <16 x float> %a)
  ret <16 x float> %r
}''')
print(llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(sys.argv[1]).emit_assembly(module))
"""


@functools.cache
def describe(options: Options) -> Target:
    if options.device is not None:
        raise Error(f"target 'cpu' runs on this machine's processor; leave out device={options.device!r}")
    triple, model, present = host_processor()
    if option := options.variant:
        needed = _features_of(option, triple)
        if options.is_export:
            model, present = option, dict.fromkeys(needed, True)
        if missing := [feature for feature in needed if not present.get(feature)]:
            raise Error(f"'cpu:{option}' needs {', '.join(missing)}, which this processor lacks; use target 'cpu'")
        # Whatever else the named processor has stays off unless this one has it too.
        model, present = option, {name: has for name, has in present.items() if name in needed or not has}
    is_x86 = triple.startswith("x86_64")
    return Target(
        name="cpu",
        keys=("cpu",),
        model=model,
        triple=triple,
        features=tuple(sorted(f"{'+' if has else '-'}{name}" for name, has in present.items())),
        threads=options.threads,
        vector_bytes=64 if present.get("avx512f") else 32 if present.get("avx") else 16,
        vector_registers=16 if is_x86 and not present.get("avx512f") else 32,
        converts_float16=present.get("f16c", False),
        cache_bytes=host.cache_bytes() or Target.cache_bytes,
    )


def diagnose() -> list[Finding]:
    target = describe(Options("cpu", host.default_threads()))
    detail = f"{host.processor_name()} ({target.model}), {target.threads} cores, {8 * target.vector_bytes}-bit vectors"
    return [Finding("processor", detail)]


def _features_of(model: str, triple: str) -> tuple[str, ...]:
    if model in _LEVELS and triple.startswith("x86_64"):
        return _LEVELS[model]
    probe = subprocess.run([sys.executable, "-c", _PROBE, model.replace("\0", "?")], capture_output=True, text=True)
    if probe.returncode or "not a recognized" in probe.stderr or model == "help":
        raise Error(
            f"'cpu:{model}' names no {triple.partition('-')[0]} processor that LLVM knows; "
            f"use plain 'cpu', a name such as 'cpu:znver3', or on x86 a level: {', '.join(_LEVELS)}"
        )
    marks = {"avx512f": "%zmm", "avx": "%ymm", "fma": "vfmadd213"}
    found = [feature for feature, mark in marks.items() if mark in probe.stdout]
    return (*found, "avx") if "avx512f" in found else tuple(found)
