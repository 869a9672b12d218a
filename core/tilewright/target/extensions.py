"""The instruction set extensions that generated code may use, by LLVM's names, and where a processor reports each.

Code is compiled for the plain processor of its family and just these, so all that it needs can be checked for.
"""

import ctypes
import sys

_AVX, _AVX512 = 0x6, 0xE6
X86 = {
    "sse3": (1, 0, 2, 0, 0), "ssse3": (1, 0, 2, 9, 0), "sse4.1": (1, 0, 2, 19, 0), "sse4.2": (1, 0, 2, 20, 0),
    "popcnt": (1, 0, 2, 23, 0), "bmi": (7, 0, 1, 3, 0), "bmi2": (7, 0, 1, 8, 0),
    "avx": (1, 0, 2, 28, _AVX), "fma": (1, 0, 2, 12, _AVX), "f16c": (1, 0, 2, 29, _AVX), "avx2": (7, 0, 1, 5, _AVX),
    "avxvnni": (7, 1, 0, 4, _AVX),
    "avx512f": (7, 0, 1, 16, _AVX512), "avx512dq": (7, 0, 1, 17, _AVX512), "avx512bw": (7, 0, 1, 30, _AVX512),
    "avx512vl": (7, 0, 1, 31, _AVX512), "avx512vnni": (7, 0, 2, 11, _AVX512),
}  # fmt: skip
"""The leaf and subleaf of `cpuid`, its register (eax to edx) and the bit; and what the system must save."""

_HWCAP, _HWCAP2 = 16, 26
ARM = {
    "aarch64": {"dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13)},
    "arm": {"neon": (_HWCAP, 12), "vfp4": (_HWCAP, 16), "hwdiv-arm": (_HWCAP, 17)},
}
"""The entry of Linux's auxiliary vector, and the bit."""
MACOS = {"dotprod": "hw.optional.arm.FEAT_DotProd", "i8mm": "hw.optional.arm.FEAT_I8MM"}


def family(triple: str) -> str:
    """ "x86_64", "aarch64", "arm" for 32 bits, or whatever else the triple or a machine's name starts with."""
    name = triple.partition("-")[0].replace("arm64", "aarch64")
    return "arm" if name.startswith("arm") else name


def known(triple: str) -> list[str]:
    return list(X86 if family(triple) == "x86_64" else ARM.get(family(triple), ()))


def of_this_arm(triple: str) -> dict[str, bool]:
    """What the system says, since LLVM does not ask after all of them. Empty on any other processor."""
    table, libc = ARM.get(family(triple), {}), ctypes.CDLL(None)
    if table and sys.platform == "darwin":
        values = {name: ctypes.c_int() for name in table}
        for name, value in values.items():
            libc.sysctlbyname(MACOS[name].encode(), ctypes.byref(value), ctypes.byref(ctypes.c_size_t(4)), None, None)
        return {name: bool(value.value) for name, value in values.items()}
    return {name: bool(libc.getauxval(entry) >> bit & 1) for name, (entry, bit) in table.items()}
