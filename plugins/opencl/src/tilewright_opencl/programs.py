"""Builds a model's program, holds each built kernel to the device's limits, and loads the binary again."""

import math
import re
import warnings
from typing import Any

from tilewright import Error, LimitError
from tilewright.plugin.runtime import Plan, Stale
from tilewright_opencl import devices

_MOST_LOG = 3000
_BY_EXTENSION = {
    "cl_arm_integer_dot_product_int8": "-DTW_ARM_DOT",
    "cl_khr_integer_dot_product": "-DTW_KHR_DOT",
    # Intel's CPU runtime takes three times as long to vectorise work-items, and `restrict` can crash its compiler.
    # It also drops some guards on a local id that it can see, so that a last block writes past the end of its buffer.
    # A `volatile` is no way to hide one: the runtime then gets some kernels with barriers wrong.
    # And past a barrier it gives all work-items the last one's value of a negated float, so it must see no negation.
    "cl_intel_vec_len_hint": "-DTW_NO_VECTORISER -Drestrict= -DTW_HIDDEN_IDS -DTW_HIDDEN_SIGNS",
}
"""Some compilers define the macro of an extension that their device lacks, so these go by the device's own list."""


def build(source: str, plan: Plan, device: devices.DriverDevice) -> bytes:
    cl = devices.api()
    if "cl_khr_fp64" not in device.extensions.split() and re.search(r"\bdouble\d*\b", source):
        raise Error(f"the model uses float64, which {devices.name(device)} lacks; cast to float32, or use target 'cpu'")
    try:
        program = _built(cl.Program(devices.context(device), source), device)
        _require_room(program, plan, device)
        return bytes(program.get_info(cl.program_info.BINARIES)[0])
    except cl.Error as problem:
        raise Error(
            f"the OpenCL compiler of {devices.name(device)} failed; update its driver, or use another device. "
            f"Its log: {str(problem)[:_MOST_LOG]}"
        ) from None


def load(binary: bytes, device: devices.DriverDevice) -> Any:
    try:
        return _built(devices.api().Program(devices.context(device), [device], [binary]), device)
    except devices.api().Error as problem:
        raise Stale(f"{devices.name(device)} does not take the stored program ({problem}); compile it again") from None


def _built(program: Any, device: devices.DriverDevice) -> Any:
    cl = devices.api()
    options = ["-w"]
    if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    options += [option for name, option in _BY_EXTENSION.items() if name in device.extensions.split()]
    if "-DTW_KHR_DOT" in options and not device.version.startswith(("OpenCL 1", "OpenCL 2")):
        options.append("-cl-std=CL3.0")
    if device.platform.name == "Oclgrind":  # It cannot run all that its own optimiser emits.
        options.append("-cl-opt-disable")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        return program.build(options, cache_dir=False)  # Our own cache holds the binary.


def _require_room(program: Any, plan: Plan, device: devices.DriverDevice) -> None:
    """Refuse a built kernel that exceeds a limit.

    One with many registers may get fewer threads than the device allows.
    """
    cl = devices.api()
    for step in {step.kernel: step for phase in plan.phases for step in phase.steps}.values():
        assert step.grid is not None
        kernel = cl.Kernel(program, step.kernel)
        threads = math.prod(step.grid.threads)
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        if threads > most:
            raise LimitError(
                f"{step.label}: the schedule has {threads} threads in a block, and {devices.name(device)} allows this "
                f"kernel {most}; use fewer threads, or smaller tiles",
                threads=most,
            )
        shared = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device)
        if shared > device.local_mem_size:
            raise LimitError(
                f"{step.label}: the kernel needs {shared} bytes of shared memory, and {devices.name(device)} has "
                f"{device.local_mem_size}; use smaller tiles"
            )
