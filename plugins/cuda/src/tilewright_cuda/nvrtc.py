"""NVIDIA's run-time compiler, which comes from PyPI and needs neither the toolkit nor a driver."""

import functools
import re
from typing import Any

from tilewright import Error

_MOST_LOG = 3000


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as problem:
        why = str(problem).partition("\n")[0]
        raise Error(f"NVRTC does not load ({why}); pip install cuda-bindings nvidia-cuda-nvrtc") from None
    return nvrtc


def version() -> str:
    return "{1}.{2}".format(*_api().nvrtcVersion())


def listed_architectures() -> str:
    return ", ".join(f"sm_{number}" for number in _api().nvrtcGetSupportedArchs()[1])


def require_architecture(number: int) -> None:
    if number not in (known := _api().nvrtcGetSupportedArchs()[1]):
        advice = "for so old a card use the target 'opencl'" if number < min(known) else "name one of those"
        advice = "pip install --upgrade nvidia-cuda-nvrtc cuda-bindings" if number > max(known) else advice
        raise Error(f"NVRTC {version()} does not know sm_{number}, only {listed_architectures()}; {advice}")


def compile_cubin(source: str, architecture: int) -> tuple[bytes, str]:
    """Compile CUDA C. Return the machine code, and a log that has each kernel's registers and spills."""
    api = _api()
    options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--ptxas-options=-v", b"--disable-warnings"]
    options.append(b"--no-cache")  # We have our own, and NVRTC's would start the driver.
    _, program = api.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    try:
        (failure,) = api.nvrtcCompileProgram(program, len(options), options)
        log = _fetched(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog, program).decode(errors="replace").strip("\0")
        if int(failure):
            raise Error(f"NVRTC {version()} failed; upgrade it, or use another target. Its log: {log[:_MOST_LOG]}")
        steady = re.sub(r".*Compile time.*\n?", "", log)  # So that an export has the same bytes each time.
        return _fetched(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, program), steady
    finally:
        api.nvrtcDestroyProgram(program)


def _fetched(size_of: Any, fill: Any, program: Any) -> bytes:
    """Read a result of NVRTC, which takes one call for its size and another for its bytes."""
    room = bytearray(size_of(program)[1])
    fill(program, room)
    return bytes(room)
