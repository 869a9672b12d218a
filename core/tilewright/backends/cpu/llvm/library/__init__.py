"""A model as one object file with a C interface, a shared library of it, a header and an example."""

from tilewright.backends.cpu.llvm.entry import emit_plan
from tilewright.backends.cpu.llvm.library import objects, sources
from tilewright.backends.cpu.llvm.library.calling import StandalonePlan
from tilewright.backends.cpu.llvm.library.model import emit_model
from tilewright.backends.cpu.llvm.library.run import emit_run
from tilewright.backends.cpu.llvm.library.support import Messages
from tilewright.runtime.artifact import Artifact
from tilewright.target import Target

_FUNCTIONS = ("open", "run", "run_seeded", "close", "message", "free")


def package(artifact: Artifact, name: str, target: Target) -> dict[str, bytes]:
    """`artifact.code` is LLVM IR."""
    linker = objects.find_linker(target)
    messages = Messages()
    signature = artifact.plan.signature
    standalone = StandalonePlan.of(artifact.plan)
    modules = [
        emit_run(standalone, name, messages, artifact.seed, target),
        emit_plan(standalone.plan, target),
        emit_model(name, artifact.weights, messages, target),
        *(text.decode() for text in artifact.code.values()),
    ]
    code = objects.one_object(modules, {f"{name}_{function}" for function in _FUNCTIONS}, target)
    return {
        f"{name}.o": code,
        f"lib{name}.so": objects.shared_library(code, linker),
        f"{name}.h": sources.header(name, signature, artifact.target, target.features, artifact.seed).encode(),
        "example.c": sources.example(name, signature).encode(),
    }
