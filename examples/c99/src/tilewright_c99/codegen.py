"""From flat kernels to C."""

from collections.abc import Iterable, Sequence

import tilewright as tw
from tilewright.plugin.c import Dialect, print_kernel
from tilewright.plugin.ir import Buffer, FlatKernel
from tilewright.plugin.runtime import Plan
from tilewright_c99.toolchain import build

_HEADERS = b"#include <math.h>\n#include <stdbool.h>\n#include <stdint.h>\n"
_TYPES = {dtype: f"{dtype}_t" for dtype in tw.DType if dtype.is_integer}
_TYPES |= {tw.DType.BOOL: "bool", tw.DType.FLOAT32: "float", tw.DType.FLOAT64: "double"}


class C99(Dialect):
    types = _TYPES

    def header(self, kernel: FlatKernel, parameters: Sequence[str]) -> str:
        return f"void {kernel.name}({', '.join(parameters)})"

    def parameter(self, buffer: Buffer, name: str, is_written: bool) -> str:
        element = "uint8_t" if buffer.dtype is tw.DType.BOOL else self.type(buffer.dtype)
        return f"{'' if is_written else 'const '}{element}* restrict {name}"

    def report(self, status: str, code: str) -> str:
        return f"*{status} = *{status} ? *{status} : {code};"

    def bitcast(self, value: str, source: tw.DType, result: tw.DType) -> str:
        return f"((union {{ {self.type(source)} from; {self.type(result)} to; }}){{{value}}}).to"


class C99Codegen:
    loader = "tilewright_c99.runtime:load"

    def compile(self, kernels: Iterable[FlatKernel], count: int, target: tw.Target) -> list[bytes]:
        return [print_kernel(kernel, C99()).encode() for kernel in kernels]

    def link(self, plan: Plan, kernels: dict[str, bytes], target: tw.Target) -> dict[str, bytes]:
        source = b"\n".join([_HEADERS, *kernels.values()])
        # An export may go to any kind of machine, so it is built where it is loaded.
        return {"c": source} if target.is_export else {"library": build(source)}
