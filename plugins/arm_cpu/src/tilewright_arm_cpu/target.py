"""The ARM processors that can be named, and the one that this machine may have."""

import functools
import platform
from dataclasses import dataclass
from typing import NamedTuple

import tilewright as tw
from tilewright.plugin.backend import Finding, Options
from tilewright.plugin.native import cache_bytes, family, host_processor
from tilewright_arm_cpu import emulator

TRIPLES = {"aarch64": "aarch64-unknown-linux-gnu", "arm": "armv7-unknown-linux-gnueabihf"}


class _Processor(NamedTuple):
    family: str
    features: tuple[str, ...]
    cache_kilobytes: tuple[int, int]
    """Level 1, and one core's share of level 2, in the usual configuration."""
    is_in_order: bool
    emulated_as: str
    """The processor of qemu's with the fewest features beyond these."""


_DOT = ("dotprod",)
_MATRIX = ("dotprod", "i8mm")
PROCESSORS = {
    "armv7": _Processor("arm", ("neon",), (32, 128), True, "cortex-a9"),
    "cortex-a7": _Processor("arm", ("neon", "vfp4", "hwdiv-arm"), (32, 128), True, "cortex-a7"),
    "aarch64": _Processor("aarch64", (), (32, 256), False, "cortex-a53"),
    "cortex-a53": _Processor("aarch64", (), (32, 128), True, "cortex-a53"),
    "cortex-a55": _Processor("aarch64", _DOT, (32, 128), True, "cortex-a76"),
    "cortex-a72": _Processor("aarch64", (), (32, 256), False, "cortex-a72"),
    "cortex-a76": _Processor("aarch64", _DOT, (64, 512), False, "cortex-a76"),
    "neoverse-n1": _Processor("aarch64", _DOT, (64, 1024), False, "neoverse-n1"),
    "neoverse-v1": _Processor("aarch64", _MATRIX, (64, 1024), False, "max"),
    "apple-m1": _Processor("aarch64", _DOT, (128, 3072), False, "cortex-a76"),
    "apple-m2": _Processor("aarch64", _MATRIX, (128, 4096), False, "max"),
    "apple-m3": _Processor("aarch64", _MATRIX, (128, 4096), False, "max"),
    "apple-m4": _Processor("aarch64", _MATRIX, (128, 4096), False, "max"),
}
_ANY = {"arm": "armv7", "aarch64": "aarch64"}
_LLVM_NAMES = {"armv7": "cortex-a9", "aarch64": "generic"}


@dataclass(frozen=True, kw_only=True)
class ARMTarget(tw.Target):
    is_in_order: bool = False
    """Such a core cannot load while it multiplies, so every load costs time."""
    emulated_as: str | None = None
    """Where the code is emulated: the processor that qemu is to be."""
    label: str = ""

    def __str__(self) -> str:
        return f"{self.name}:{self.label}"


def is_arm_host() -> bool:
    triple, _, features = host_processor()
    return family(triple) == "aarch64" or "neon" in features


def describe(options: Options) -> ARMTarget:
    if options.device not in (None, "emulated"):
        raise tw.Error(f"target 'arm_cpu' has no device {options.device!r}; leave it out, or use device='emulated'")
    if options.variant and options.variant not in PROCESSORS:
        raise tw.Error(f"'{options.target}' names no processor that is known; use one of {', '.join(PROCESSORS)}")
    triple, model, present = host_processor()
    is_emulated = options.device == "emulated" and not options.is_export
    if not options.variant and is_arm_host() and not is_emulated:
        known = PROCESSORS.get(model, PROCESSORS[_ANY[family(triple)]])
        name = model
        processor = known._replace(family=family(triple), features=present)
        caches = cache_bytes()
        if family(triple) != "aarch64":
            model = "cortex-a7" if "vfp4" in present else "cortex-a9"
    else:
        name = options.variant or "aarch64"
        processor = PROCESSORS[name]
        model = _LLVM_NAMES.get(name, name)
        caches = None
        if is_emulated:
            emulator.tools(processor.family)
        elif not options.is_export:
            _require_runnable(name, processor.family, processor.features)
        if is_emulated or processor.family != family(triple):
            triple = TRIPLES[processor.family]
    return ARMTarget(
        name="arm_cpu",
        keys=("arm_cpu", "cpu"),
        label=name,
        model=model,
        triple=triple,
        features=processor.features,
        threads=options.threads,
        vector_registers=32 if processor.family == "aarch64" else 16,
        converts_float16=processor.family == "aarch64" or "vfp4" in processor.features,
        cache_bytes=caches or (processor.cache_kilobytes[0] << 10, processor.cache_kilobytes[1] << 10),
        is_in_order=processor.is_in_order,
        emulated_as=processor.emulated_as if is_emulated else None,
    )


def _require_runnable(name: str, wanted: str, features: tuple[str, ...]) -> None:
    triple, _, present = host_processor()
    way_out = "run it on the emulator with device='emulated', or export it with 'tilewright export'"
    if family(triple) != wanted:
        raise tw.Error(f"'arm_cpu:{name}' is for {wanted}, and this machine is {platform.machine()}; {way_out}")
    if missing := [feature for feature in features if feature not in present]:
        raise tw.Error(
            f"'arm_cpu:{name}' needs {', '.join(missing)}, which this processor lacks; use 'cpu', or {way_out}"
        )


def diagnose() -> list[Finding]:
    findings = []
    if is_arm_host():
        _, model, features = host_processor()
        findings.append(Finding("processor", f"{model}, with {', '.join(features) or 'plain NEON'}"))
    for wanted, name in _ANY.items():
        findings.append(Finding.of(f"emulator for {name}", functools.partial(_tools_found, wanted)))
    return findings


def _tools_found(wanted: str) -> str:
    return " and ".join(emulator.tools(wanted))
