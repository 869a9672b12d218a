"""Kernel libraries in C programs under qemu, on both architectures."""

import numpy as np

from kernel_programs import Library, Machine, Request, Suite

AARCH64 = ("aarch64-linux-gnu-gcc", "-static")
SMALL = {"variant": [{"op": "depthwise_conv2d", "window": 1}]}


class TestAArch64(Suite):
    machine = Machine("arm_cpu:cortex-a53", AARCH64, ("qemu-aarch64", "-cpu", "cortex-a53"))


class TestARMv7(Suite):
    machine = Machine("arm_cpu:cortex-a7", ("arm-linux-gnueabihf-gcc", "-static"), ("qemu-arm", "-cpu", "cortex-a7"))


def test_a_newer_library_is_refused_by_an_older_processor(tmp_path):
    library = Library(SMALL, tmp_path, Machine("arm_cpu:cortex-a76", AARCH64))
    request = Request(*library.kernels, (1, 1, 1, 1, 1), [np.float32([3])] * 2, 4)
    (old,), (new,) = (library.ask([request], ["qemu-aarch64", "-cpu", name]) for name in ("cortex-a53", "cortex-a76"))
    assert old[0].startswith("this processor lacks")
    assert "dotprod" in old[0]
    assert new == ("no error", (1, 1, 1, 1), np.float32(9).tobytes())
