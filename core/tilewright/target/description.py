"""The description of a target, from which templates work out their defaults."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tilewright.ir.dtype import DType
from tilewright.ir.intrinsic import Intrinsic
from tilewright.target.micro_kernel import MicroKernel


@dataclass(frozen=True, kw_only=True)
class Target:
    """A machine to compile for. A plugin may subclass it to describe more."""

    lowering: ClassVar[str] = "tilewright.lower:Lowering"
    """The class that lowers kernels for this kind of machine, as "module:name". It is imported only to compile."""

    name: str
    keys: tuple[str, ...]
    """Where templates are looked up, from specific to general."""
    model: str = ""
    """The processor, by the code generator's name for it."""
    hardware: str = ""
    """The name of the device, which tuning records go by. If it is left out, this machine's processor is meant."""
    triple: str = ""
    features: tuple[str, ...] = ()
    """The instruction set extensions that code may use, such as "avx2". The model only guides their choice."""
    threads: int = 1
    vector_bytes: int = 16
    vector_registers: int = 16
    converts_float16: bool = False
    """Whether instructions convert between float16 and float32."""
    cache_bytes: tuple[int, int] = (32 << 10, 256 << 10)
    """The sizes of one core's L1 and L2 data caches."""
    cache_line: int = 64
    local_bytes: int = 16 << 10
    """The most that one buffer may take of a thread's stack or private memory."""
    scopes: tuple[str, ...] = ()
    """Storage scopes besides "local" and "arena"."""
    thread_axes: tuple[str, ...] = ()
    """What a loop can be bound to."""
    intrinsics: tuple[Intrinsic, ...] = ()
    """The intrinsics that the code generator can emit."""
    micro_kernels: tuple[MicroKernel, ...] = ()
    """Those of the registered micro-kernels that run on it."""
    precision: str = "float32"
    """With "float16", weights and the tensors between kernels are stored in float16. With "int8", rewrites may
    quantise products."""
    allows_winograd: bool = True
    """Whether a template may use Winograd's method, which rounds differently from the plain sum."""
    is_export: bool = False

    @property
    def host_threads(self) -> int:
        """How many of the host's threads run the kernels. It is 0 where a device runs them."""
        return self.threads

    def lanes(self, dtype: DType) -> int:
        """How many elements fill a vector register."""
        return max(self.vector_bytes // dtype.bytes, 1)

    def with_micro_kernels(self, kernels: Iterable[MicroKernel]) -> Self:
        """Give a CPU those of these micro-kernels that run on it, and their instructions."""
        own = tuple(kernel for kernel in kernels if "cpu" in self.keys and kernel.runs_on(self))
        instructions = (kernel.instruction for kernel in own if kernel.instruction is not None)
        return replace(self, micro_kernels=own, intrinsics=tuple(dict.fromkeys([*self.intrinsics, *instructions])))

    def __str__(self) -> str:
        return f"{self.name}:{self.model}" if self.model else self.name
