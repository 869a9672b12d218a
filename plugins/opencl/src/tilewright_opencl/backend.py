"""Makes a backend for a family of OpenCL devices. Nothing here loads a driver or the C printer until it is called."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import tilewright as tw
from tilewright.plugin.backend import Finding, Options
from tilewright.plugin.ir import FlatKernel
from tilewright.plugin.runtime import Plan
from tilewright_opencl import devices, programs
from tilewright_opencl.target import OpenCLTarget

if TYPE_CHECKING:
    from tilewright_opencl.dialect import OpenCLC


def opencl_backend(typical: OpenCLTarget, summary: str, dialect: OpenCLC | None = None) -> tw.Backend:
    return tw.Backend(
        name=typical.name,
        summary=summary,
        keys=typical.keys,
        describe=functools.partial(describe, typical),
        diagnose=functools.partial(diagnose, typical),
        codegen=_Codegen(dialect),
    )


def describe(typical: OpenCLTarget, options: Options) -> OpenCLTarget:
    if options.variant:
        raise tw.Error(f"target '{typical.name}' takes no option, got '{options.variant}'; use device= to choose")
    if options.is_export and options.device is None:
        return replace(typical, threads=options.threads)
    device = devices.find(options.device, typical.name, typical.vendor, typical.kind)
    if options.precision == "float16" and "cl_khr_fp16" not in device.extensions.split():
        raise tw.Error(f"{devices.name(device)} has no fp16 (cl_khr_fp16); leave out precision=, or use another device")
    actual = replace(
        typical,
        hardware=devices.name(device),
        device=options.device,
        threads=options.threads,
        max_threads=device.max_work_group_size,
        max_extents=tuple(device.max_work_item_sizes[:3]),
        shared_bytes=device.local_mem_size,
        compute_units=device.max_compute_units,
        subgroup_sizes=tuple(size for size in typical.subgroup_sizes if size in devices.subgroup_sizes(device)),
        image_limit=(device.image2d_max_height, device.image2d_max_width) if device.image_support else (0, 0),
        image_dtypes=devices.image_dtypes(device),
    )
    if options.device not in devices.EMULATORS:
        return actual
    rows, columns = map(min, actual.image_limit, typical.image_limit)
    return replace(
        actual,
        max_threads=min(actual.max_threads, typical.max_threads),
        max_extents=typical.max_extents,
        shared_bytes=min(actual.shared_bytes, typical.shared_bytes),
        compute_units=typical.compute_units,
        image_limit=(rows, columns),
    )


def diagnose(typical: OpenCLTarget) -> Iterable[Finding]:
    """The `opencl` target lists all that there is, and the others only what they would run on."""
    try:
        yield Finding("default device", devices.name(devices.find(None, typical.name, typical.vendor)))
    except tw.Error:
        yield Finding("default device", f"no {typical.vendor or 'OpenCL'} {typical.kind}", devices.DRIVER_ADVICE)
    if not typical.vendor:
        yield from (Finding(f"device {n}", devices.summary(device)) for n, device in enumerate(devices.installed()))
        for name in devices.EMULATORS:
            yield Finding.of(f"device '{name}'", functools.partial(_stand_in_summary, name))


def _stand_in_summary(name: str) -> str:
    return f"{devices.EMULATORS[name].title}: {devices.summary(devices.find(name, '', ''))}"


class _Codegen:
    """All of a model's kernels are one program, which is built while compiling and stored as the driver's binary."""

    loader = "tilewright_opencl.runtime:load"

    def __init__(self, dialect: OpenCLC | None) -> None:
        self._dialect = dialect

    def compile(self, kernels: Iterable[FlatKernel], count: int, target: tw.Target) -> list[bytes]:
        from tilewright.plugin.c import print_kernel
        from tilewright_opencl.dialect import OpenCLC

        return [print_kernel(kernel, self._dialect or OpenCLC()).encode() for kernel in kernels]

    def link(self, plan: Plan, kernels: dict[str, bytes], target: tw.Target) -> dict[str, bytes]:
        from tilewright_opencl.dialect import PRELUDE

        assert isinstance(target, OpenCLTarget)
        source = "\n".join([PRELUDE, *(text.decode() for text in kernels.values())])
        code = {"source": source.encode(), "vendor": target.vendor.encode()}
        if target.is_export:  # A binary suits one version of one driver, so an export is built when it is loaded.
            return code
        device = devices.find(target.device, target.name, target.vendor)
        binary = programs.build(source, plan, device) if kernels else b""
        return code | {"binary": binary, "device": devices.identity(device).encode()}
