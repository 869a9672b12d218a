"""Describes this machine's processor, or another one of its family that the target names."""

import functools
import re
import subprocess
import sys

from tilewright.dispatch.backend import Finding
from tilewright.errors import Error
from tilewright.runtime.jit import host_processor
from tilewright.runtime.options import Options
from tilewright.target import Target, extensions, host

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_LEVELS = {"x86-64": (), "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}

# LLVM has no call that lists a processor's features, and it aborts on a name that it does not know. So a child process
# compiles a wide comparison, and we read the answer off the instruction that it uses.
_PROBE = """
import sys
import llvmlite.binding as llvm
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
module = llvm.parse_assembly('''define <8 x i64> @f(<8 x i64> %a, <8 x i64> %b) "min-legal-vector-width"="512" {
  %greater = icmp sgt <8 x i64> %a, %b
  %mask = sext <8 x i1> %greater to <8 x i64>
  ret <8 x i64> %mask
}''')
print(llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(sys.argv[1]).emit_assembly(module))
"""
_MARKS = {r"vpcmpgtq\s+%zmm": _V4, r"vpcmpgtq\s+%ymm": _V3, "vpcmpgtq|vpcomgtq": (*_V2, "avx"), "pcmpgtq": _V2}


@functools.cache
def describe(options: Options) -> Target:
    """The target for `cpu` or `cpu:MODEL`. Unless it is for an export, this machine must be able to run its code."""
    if options.device is not None:
        raise Error(f"target 'cpu' runs on this machine's processor; leave out device={options.device!r}")
    triple, model, features = host_processor()
    if options.variant:
        model = options.variant
        present = features
        features = _features_of(model, triple)
        if (missing := [name for name in features if name not in present]) and not options.is_export:
            raise Error(f"'cpu:{model}' needs {', '.join(missing)}, which this processor lacks; use target 'cpu'")
    is_aarch64 = extensions.family(triple) == "aarch64"
    return Target(
        name="cpu",
        keys=("cpu",),
        model=model,
        triple=triple,
        features=features,
        threads=options.threads,
        vector_bytes=64 if "avx512f" in features else 32 if "avx" in features else 16,
        vector_registers=32 if is_aarch64 or "avx512f" in features else 16,
        converts_float16=is_aarch64 or "f16c" in features,
        cache_bytes=host.cache_bytes() or Target.cache_bytes,
    )


def diagnose() -> list[Finding]:
    target = describe(Options("cpu", host.default_threads()))
    detail = f"{host.processor_name()} ({target.model}), {target.threads} cores, {8 * target.vector_bytes}-bit vectors"
    return [Finding("processor", detail)]


def _features_of(model: str, triple: str) -> tuple[str, ...]:
    """The extensions that code may use on a named processor, or at a named level of x86-64."""
    if model in _LEVELS and triple.startswith("x86_64"):
        return _LEVELS[model]
    probe = subprocess.run([sys.executable, "-c", _PROBE, model.replace("\0", "?")], capture_output=True, text=True)
    if probe.returncode or "not a recognized" in probe.stderr or model == "help":
        raise Error(
            f"'cpu:{model}' names no {triple.partition('-')[0]} processor that LLVM knows; "
            f"use plain 'cpu', a name such as 'cpu:znver3', or on x86 a level: {', '.join(_LEVELS)}"
        )
    return next((features for mark, features in _MARKS.items() if re.search(mark, probe.stdout)), ())
