"""Has LLVM turn IR text into an object file."""

import functools

import llvmlite.binding as llvm

from tilewright.target import Target


@functools.cache
def _machine(triple: str, model: str, features: tuple[str, ...], level: int) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(model, ",".join(features), opt=level, jit=True)


def _prepare(text: str, target: Target, optimise: bool) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    """The emitter has already vectorised, unrolled, hoisted and shared, so LLVM's optimiser only makes SSA values."""
    machine = _machine(target.triple, target.model, target.features, 2 if optimise else 0)
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    module = llvm.parse_assembly(header + text, llvm.create_context())
    module.verify()
    if optimise:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine, module


def compile_module(text: str, target: Target, *, optimise: bool = True) -> bytes:
    machine, module = _prepare(text, target, optimise)
    return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    machine, module = _prepare(text, target, True)
    return str(machine.emit_assembly(module))
