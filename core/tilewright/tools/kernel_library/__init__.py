"""`tw.export_kernels`: convolutions whose sizes are arguments, as a static library for a runtime with no compiler."""

import os
from dataclasses import asdict, replace
from pathlib import Path

from tilewright.backends.cpu.llvm import LLVMCodegen
from tilewright.backends.cpu.llvm.library.table import FUNCTIONS, LibraryEntry, library_object
from tilewright.compiler.choosing import Forced
from tilewright.compiler.pipeline import compile_graph
from tilewright.compiler.progress import Progress
from tilewright.dispatch import plugins
from tilewright.dispatch.knobs import configure
from tilewright.dispatch.template import Workload
from tilewright.errors import Error
from tilewright.graph.graph import call_of
from tilewright.runtime import manifest
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.options import Options
from tilewright.target import Target
from tilewright.tools.folders import Folder, c_name
from tilewright.tools.kernel_library.archive import archive
from tilewright.tools.kernel_library.header import header, struct_fields
from tilewright.tools.kernel_library.spec import Spec, blaming, read_spec
from tilewright.tools.kernel_library.variant import KernelVariant
from tilewright.version import __version__

__all__ = ["export_kernels", "read_spec"]


def export_kernels(
    spec: Spec,
    folder: str | os.PathLike[str],
    target: str = "cpu",
    *,
    name: str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Build the variants of a spec into a folder, and return the paths of the library, its header and its manifest.

    `spec` is the path of a TOML file, or a dict of the same form. `name` is what the files and the C functions are
    called; by default, as the spec's file is. `threads` is how many to plan for, and any number may run a kernel. The
    folder must be new, empty or an earlier kernel library of the same name.
    """
    options = replace(Options.checked(target, threads), is_export=True)
    places = read_spec(spec)
    name = c_name(name, spec, "kernels")
    output = Folder(folder, name, manifest.KERNEL_LIBRARY)
    described = _describe(options)
    forced = {}
    for variant, place in places.items():
        with blaming(f"{place}: key 'tiles'"):
            forced[variant] = _forced(variant, described)

    report = progress or (lambda done, total, what: None)
    entries = []
    for number, (variant, place) in enumerate(places.items()):
        report(number, len(places) + 1, variant.name)
        with blaming(f"{place}: {variant.name}"):
            artifact = compile_graph(variant.graph(), options, forced=forced[variant])
        assert isinstance(artifact, Artifact)
        entries.append(LibraryEntry(struct_fields(variant), artifact))
    report(len(places), len(places) + 1, "machine code")
    library = archive(library_object(name, entries, described), [f"{name}_{function}" for function in FUNCTIONS])
    files = {f"lib{name}.a": library, f"{name}.h": header(name, list(places), described).encode()}
    fields = {"tilewright": __version__, "name": name, "target": str(described), "triple": described.triple}
    listed = {variant.name: asdict(variant) | {"tiles": variant.config} for variant in places}
    return output.write(files, {**fields, "features": described.features, "kernels": listed})


def _describe(options: Options) -> Target:
    registry = plugins.installed()
    if not isinstance(registry.backend(options.target).codegen, LLVMCodegen):
        raise Error(f"a kernel library is for a CPU, and target '{options.target}' is none; use 'cpu' or 'arm_cpu'")
    target = registry.resolve(options)[1]
    if "linux" not in target.triple:
        raise Error(f"a kernel library is for Linux, and target '{target}' is {target.triple}; choose another")
    return target


def _forced(variant: KernelVariant, target: Target) -> Forced | None:
    """The tiles, as knobs of whichever template the target chooses."""
    if not variant.config:
        return None
    call = next(call for call in map(call_of, variant.graph().nodes) if "conv2d" in call.op)
    work = Workload(call, call.inputs, (False, False), target)
    template, _ = plugins.installed().choose_template(work)
    assert template is not None
    configure(str(template), template.knobs(work), variant.config)
    return Forced(template.name, variant.config)
