"""A model as one object file with a C interface, a shared library of it, a header and an example."""

import re

from tilewright.backends.cpu.llvm.library import objects, sources
from tilewright.backends.cpu.llvm.library.flow import emit_flow
from tilewright.backends.cpu.llvm.library.model import emit_model
from tilewright.backends.cpu.llvm.library.run import emit_run
from tilewright.backends.cpu.llvm.library.support import Messages
from tilewright.runtime import abi
from tilewright.runtime.artifact import Artifact
from tilewright.target import Target

_FUNCTIONS = ("open", "run", "close", "message", "free")


def package(artifact: Artifact, name: str, target: Target) -> dict[str, bytes]:
    """`artifact.code` is LLVM IR."""
    linker, messages, signature = objects.find_linker(target), Messages(), artifact.plan.signature
    if artifact.plan.main is None:
        plain, kernels = [emit_run(artifact.plan, name, messages)], [code.decode() for code in artifact.code.values()]
    else:  # The parts call their kernels and phases alike, and each comes with the same pool.
        plain = emit_flow(artifact.plan, name, messages)
        texts = ((n, code.decode()) for n, part in enumerate(artifact.parts()) for code in part.code.values())
        kernels = [*dict.fromkeys(re.sub(rf"@(?=kernel\d|{abi.ENTRY}\d)", f"@part{n}.", text) for n, text in texts)]
    plain.append(emit_model(name, artifact.weights.joined(), messages, target))
    code = objects.one_object(plain, kernels, {f"{name}_{function}" for function in _FUNCTIONS}, target)
    return {
        f"{name}.o": code,
        f"lib{name}.so": objects.shared_library(code, linker),
        f"{name}.h": sources.header(name, signature, artifact.target, target.features).encode(),
        "example.c": sources.example(name, signature).encode(),
    }
