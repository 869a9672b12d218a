"""The instruction set extensions that generated code may use, by LLVM's names, and where a processor reports each.

Code is compiled for the plain processor of its family and just these, so all that it needs can be checked for.
"""

import ctypes
import sys

_AVX = 0x6
_AVX512 = 0xE6
X86 = {
    "sse3": (1, 0, 2, 0, 0), "ssse3": (1, 0, 2, 9, 0), "sse4.1": (1, 0, 2, 19, 0), "sse4.2": (1, 0, 2, 20, 0),
    "popcnt": (1, 0, 2, 23, 0), "bmi": (7, 0, 1, 3, 0), "bmi2": (7, 0, 1, 8, 0),
    "avx": (1, 0, 2, 28, _AVX), "fma": (1, 0, 2, 12, _AVX), "f16c": (1, 0, 2, 29, _AVX), "avx2": (7, 0, 1, 5, _AVX),
    "avxvnni": (7, 1, 0, 4, _AVX),
    "avx512f": (7, 0, 1, 16, _AVX512), "avx512dq": (7, 0, 1, 17, _AVX512), "avx512bw": (7, 0, 1, 30, _AVX512),
    "avx512vl": (7, 0, 1, 31, _AVX512), "avx512vnni": (7, 0, 2, 11, _AVX512),
}  # fmt: skip
"""Where `cpuid` reports each: the leaf, the subleaf, the register (0 to 3 for eax to edx) and the bit. The last number
has the bits of XCR0 that must be set, which say that the operating system saves the extension's registers.
"""

_HWCAP = 16
_HWCAP2 = 26
ARM = {
    "aarch64": {"dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13)},
    "arm": {"neon": (_HWCAP, 12), "vfp4": (_HWCAP, 16), "hwdiv-arm": (_HWCAP, 17)},
}
"""Where Linux reports each extension: the entry of the auxiliary vector, and the bit in it."""
MACOS = {"dotprod": "hw.optional.arm.FEAT_DotProd", "i8mm": "hw.optional.arm.FEAT_I8MM"}


def family(triple: str) -> str:
    """The family of a triple or of a machine's name: "x86_64", "aarch64", "arm" for 32 bits, or else its first part."""
    name = triple.partition("-")[0].replace("arm64", "aarch64")
    return "arm" if name.startswith("arm") else name


def known(triple: str) -> list[str]:
    """The names of the extensions that generated code may use in this family of processors."""
    return list(X86 if family(triple) == "x86_64" else ARM.get(family(triple), ()))


def of_this_arm(triple: str) -> dict[str, bool]:
    """Which extensions this ARM processor has, by the system, since LLVM does not detect them all.

    The result is empty on any other kind of processor.
    """
    table = ARM.get(family(triple), {})
    libc = ctypes.CDLL(None)
    if table and sys.platform == "darwin":
        values = {name: ctypes.c_int() for name in table}
        for name, value in values.items():
            libc.sysctlbyname(MACOS[name].encode(), ctypes.byref(value), ctypes.byref(ctypes.c_size_t(4)), None, None)
        return {name: bool(value.value) for name, value in values.items()}
    return {name: bool(libc.getauxval(entry) >> bit & 1) for name, (entry, bit) in table.items()}
