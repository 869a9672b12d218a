"""Describes an NVIDIA GPU, or an architecture that the emulator stands in for."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright import Error
from tilewright.plugin.backend import Finding, GPUTarget, Options
from tilewright.plugin.ir import DOT4
from tilewright_cuda import driver, emulator, nvrtc
from tilewright_cuda.instructions import MMA_K8, MMA_K16

KEYS = ("cuda", "gpu")
_EMULATED = 80
_MULTIPROCESSORS = {75: 40, 80: 108, 86: 82, 89: 128, 90: 132}
"""Of the T4, the A100, the RTX 3090 and 4090, and the H100."""


@dataclass(frozen=True, kw_only=True)
class CUDATarget(GPUTarget):
    architecture: int

    def __str__(self) -> str:
        return f"cuda:sm_{self.architecture}"


def describe(options: Options) -> CUDATarget:
    if options.variant and not re.fullmatch(r"sm_[1-9][0-9]{1,3}", options.variant):
        raise Error(f"'{options.target}' names no architecture; use plain 'cuda', or a name such as 'cuda:sm_90'")
    architecture = int(options.variant[3:] or 0)
    if architecture:
        nvrtc.require_architecture(architecture)
    if options.device == "emulated" or (options.is_export and architecture and options.device is None):
        if not options.is_export:
            emulator.compiler()
        architecture = architecture or _EMULATED
        multiprocessors = _MULTIPROCESSORS.get(architecture, 128)
        hardware = ""
    else:
        card = _card(options)
        architecture = architecture or card.architecture
        multiprocessors = card.multiprocessors
        hardware = card.name
        if not card.runs(architecture):
            raise Error(f"{card.name} is sm_{card.architecture}, and cannot run '{options.target}'; use plain 'cuda'")
        nvrtc.require_architecture(architecture)
    # These limits are those of every architecture that NVRTC knows.
    return CUDATarget(
        name="cuda",
        keys=KEYS,
        hardware=hardware,
        architecture=architecture,
        device=options.device,
        threads=options.threads,
        max_threads=1024,
        max_extents=(1024, 1024, 64),
        shared_bytes=48 << 10,
        compute_units=multiprocessors,
        subgroup_sizes=(2, 4, 8, 16, 32),
        registers=128,  # So that two blocks of 256 threads share a multiprocessor.
        intrinsics=(DOT4, MMA_K8, MMA_K16) if architecture >= 80 else (DOT4, MMA_K8),
    )


def _card(options: Options) -> driver.Card:
    try:
        return driver.find(options.device)
    except Error as problem:
        if not options.is_export or options.device is not None:
            raise
        cause = str(problem).partition("; ")[0]
        raise Error(f"{cause}; to export without a card, name an architecture, as in 'cuda:sm_90'") from None


def diagnose() -> Iterator[Finding]:
    yield Finding.of("NVRTC", lambda: f"{nvrtc.version()}, for {nvrtc.listed_architectures()}")
    yield (library := Finding.of("driver", lambda: f"for CUDA {driver.version()}"))
    yield (binding := Finding.of("pycuda", driver.pycuda_version))
    if not library.remedy and not binding.remedy:
        yield (cards := Finding.of("devices", lambda: f"{len(driver.cards())} found"))
        for card in [] if cards.remedy else driver.cards():
            yield Finding.of(f"device {card.number}", functools.partial(_summary, card))
    yield Finding.of("device 'emulated'", lambda: f"kernels as C++, through {emulator.compiler()}")


def _summary(card: driver.Card) -> str:
    nvrtc.require_architecture(card.architecture)
    return f"{card.name}, sm_{card.architecture}, {card.multiprocessors} multiprocessors, {card.bytes >> 20:,} MB"
