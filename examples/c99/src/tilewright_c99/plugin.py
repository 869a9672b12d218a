"""Registers the `c99` target."""

import tilewright as tw
from tilewright.plugin.backend import Finding
from tilewright_c99 import target, toolchain
from tilewright_c99.codegen import C99Codegen
from tilewright_c99.templates import Tiles

TILEWRIGHT_INTERFACE = 1


def diagnose() -> list[Finding]:
    return [Finding.of("C compiler", lambda: " ".join(toolchain.compiler()))]


BACKEND = tw.Backend(
    name="c99",
    summary="portable C99 on one thread, through the system's C compiler",
    describe=target.describe,
    diagnose=diagnose,
    codegen=C99Codegen(),
)


@tw.hookimpl
def tilewright_register(registry: tw.Registry) -> None:
    registry.add_backend(BACKEND)
    registry.add_templates(*Tiles.for_ops("conv2d", "dense", "batch_matmul"))
