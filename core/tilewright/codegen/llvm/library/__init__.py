"""A model as one object file with a C interface, a shared library of it, a header and an example."""

from tilewright.codegen.llvm.library import objects, sources
from tilewright.codegen.llvm.library.run import emit_run
from tilewright.codegen.llvm.library.support import FUNCTIONS, Messages, emit_support
from tilewright.runtime.artifact import Artifact
from tilewright.target import Target


def package(artifact: Artifact, name: str, target: Target) -> dict[str, bytes]:
    """`artifact.code` is LLVM IR."""
    linker, messages, signature = objects.find_linker(target), Messages(), artifact.plan.signature
    plain = [emit_run(artifact.plan, name, messages), emit_support(name, artifact.weights, messages, target)]
    kernels = [code.decode() for code in artifact.code.values()]
    code = objects.one_object(plain, kernels, {f"{name}_{function}" for function in FUNCTIONS}, target)
    return {
        f"{name}.o": code,
        f"lib{name}.so": objects.shared_library(code, linker),
        f"{name}.h": sources.header(name, signature, artifact.target, target.features).encode(),
        "example.c": sources.example(name, signature).encode(),
    }
