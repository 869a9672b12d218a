"""From flat kernels to cubins. For the emulator they are compiled twice: by NVRTC all the same, and as C++."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import tilewright as tw
from tilewright.plugin.ir import FlatKernel
from tilewright.plugin.runtime import Plan
from tilewright_cuda import emulator, nvrtc
from tilewright_cuda.prelude import ON_THE_GPU, PRELUDE
from tilewright_cuda.target import CUDATarget

_KERNELS_PER_MODULE = 8
"""Modules compile side by side."""


class CUDACodegen:
    loader = "tilewright_cuda.runtime:load"

    def compile(self, kernels: Iterable[FlatKernel], count: int, target: tw.Target) -> list[bytes]:
        from tilewright.plugin.c import print_kernel
        from tilewright_cuda.dialect import CUDAC

        return [print_kernel(kernel, CUDAC()).encode() for kernel in kernels]

    def link(self, plan: Plan, kernels: dict[str, bytes], target: tw.Target) -> dict[str, bytes]:
        assert isinstance(target, CUDATarget)
        texts = {name: text.decode() for name, text in kernels.items()}
        names = list(kernels)
        modules = [names[n : n + _KERNELS_PER_MODULE] for n in range(0, len(names), _KERNELS_PER_MODULE)]
        sources = ["\n".join([ON_THE_GPU, PRELUDE, *(texts[name] for name in module)]) for module in modules]
        is_emulated = target.device == "emulated" and not target.is_export
        with ThreadPoolExecutor(target.threads) as pool:
            library = pool.submit(emulator.build, texts) if is_emulated else None
            built = list(pool.map(lambda source: nvrtc.compile_cubin(source, target.architecture), sources))
        return {
            "modules": json.dumps(modules).encode(),
            "source": json.dumps(texts, indent=0).encode(),
            "log": "".join(log for _, log in built).encode(),
            **{f"cubin{number}": cubin for number, (cubin, _) in enumerate(built)},
            **({"emulator": library.result()} if library else {}),
        }
