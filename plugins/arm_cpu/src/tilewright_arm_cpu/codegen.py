"""The core's LLVM code generator, whose objects are linked for qemu when they are to be emulated."""

import tilewright as tw
from tilewright.plugin.llvm import LLVMCodegen, compile_module
from tilewright.plugin.native import POOL_OBJECT, family
from tilewright.plugin.runtime import Plan
from tilewright_arm_cpu import emulator
from tilewright_arm_cpu.target import ARMTarget


class ARMCodegen(LLVMCodegen):
    loader = "tilewright_arm_cpu.loader:load"

    def link(self, plan: Plan, kernels: dict[str, bytes], target: tw.Target) -> dict[str, bytes]:
        assert isinstance(target, ARMTarget)
        code = super().link(plan, kernels, target)
        kind = family(target.triple)
        if target.emulated_as is None:
            return code
        del code[POOL_OBJECT]
        driver = compile_module(emulator.emit_driver(kind), target.triple)
        program = emulator.link(kind, [driver, *code.values()])
        return {"program": program, "stand-in": f"{kind} {target.emulated_as}".encode()}
