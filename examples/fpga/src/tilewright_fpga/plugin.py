"""Registers the targets. They have no threads to bind, so the core's `serial` rules schedule every kernel."""

from dataclasses import replace

import tilewright as tw
from tilewright.plugin.backend import Options
from tilewright_fpga.dialects import Intel, Xilinx
from tilewright_opencl.api import OpenCLC, OpenCLTarget, opencl_backend

TILEWRIGHT_INTERFACE = 1
TILEWRIGHT_REQUIRES = ("opencl",)


def _backend(name: str, vendor: str, dialect: OpenCLC, summary: str) -> tw.Backend:
    keys = (name, "fpga", "serial")
    typical = OpenCLTarget(
        name=name, keys=keys, vendor=vendor, kind="FPGA", max_threads=1, thread_axes=(), scopes=(), intrinsics=()
    )
    return opencl_backend(typical, summary, dialect)


_AOCL = _backend("aocl_sw_emu", "Emulation", Intel(), "OpenCL for Intel FPGAs, on Intel's emulator")
_SDACCEL = _backend("sdaccel", "Xilinx", Xilinx(), "OpenCL for Xilinx FPGAs, as source for Xilinx's tools")


def _describe_sdaccel(options: Options) -> tw.Target:
    if options.device is None and not options.is_export:
        raise tw.Error(
            "target 'sdaccel' cannot run on a card, since Xilinx's driver builds no source; use device='emulated', "
            "or write the source for Xilinx's tools with 'tilewright export'"
        )
    return _SDACCEL.describe(options)


@tw.hookimpl
def tilewright_register(registry: tw.Registry) -> None:
    registry.add_backend(_AOCL)
    registry.add_backend(replace(_SDACCEL, describe=_describe_sdaccel, diagnose=lambda: ()))
