"""Compiles a model afresh for its `Report`, and gives the names by which the tools show a report's kernels."""

import re
from collections.abc import Iterable, Mapping

from tilewright.compiler.models import Progress
from tilewright.compiler.pipeline import compile_with_report
from tilewright.compiler.records import Choices
from tilewright.compiler.report import Fused, Report
from tilewright.dispatch import plugins
from tilewright.dispatch.knobs import Config
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.graph.graph import Graph, call_of
from tilewright.ir.tensor import Array, Call, Tensor
from tilewright.runtime.options import Options
from tilewright.runtime.sizes import Sizes


def report_on(graph: Graph, options: Options, progress: Progress | None = None, keep_results: bool = False) -> Report:
    backend, target = plugins.installed().resolve(options)
    if backend.codegen is None:
        raise Error(f"target '{options.target}' has no kernels to show; use 'cpu'")
    return compile_with_report(
        graph, backend, target, choices=Choices.of(options, target), progress=progress, keep_results=keep_results
    )


def tensors_of(
    graph: Graph, report: Report, feeds: Mapping[str, Array], results: Mapping[str, Array]
) -> dict[Tensor, Array]:
    """The inputs and each kernel's result, from a run of a model that was compiled from `graph` to keep those."""
    kept = zip(report.kernels, list(results.values())[len(graph.outputs) :], strict=True)
    return {x: feeds[name] for name, x in graph.inputs.items()} | {kernel.group.result: x for kernel, x in kept}


def sizes_of(report: Report, known: Mapping[Tensor, Array]) -> Sizes:
    """The sizes of a run. `known` has its inputs, and any other of its tensors."""
    sizes = Sizes.of_inputs(report.artifact.plan.signature, *(known[x].shape for x in report.graph.inputs.values()))
    for count in report.graph.counts.values():
        sizes = sizes.counted(int(evaluate([count], known, sizes.values)[0]))
    return sizes


def nodes_of(kernel: Fused) -> list[str]:
    """The file's nodes that a kernel computes. One that the compiler made up goes by its operators."""
    calls = [call_of(node) for node in kernel.group.nodes]
    return list(dict.fromkeys(label for call in calls for label in labels_of(call))) or [call.op for call in calls]


def labels_of(call: Call) -> list[str]:
    """An operator that was gathered from several nodes has all their labels."""
    return re.split(r"(?<=\)), (?=node )", call.label) if call.label else []


def templates_of(kernel: Fused) -> str:
    return " + ".join(dict.fromkeys(use.owner.full_name for use in kernel.source.uses))


def config_of(kernel: Fused) -> Config:
    """Where several templates and rules share a kernel, the later ones' knobs are named after their blocks."""
    return {
        f"{use.block}.{knob}" if n else knob: value
        for n, use in enumerate(kernel.source.uses)
        for knob, value in use.config.items()
    }


def config_text(config: Config) -> str:
    return " ".join(f"{knob}={value}" for knob, value in config.items())


def brief(labels: Iterable[str]) -> str:
    """`node '/a/Conv' (Conv)` and `node '/a/b' (Relu)` become `/a/{Conv, b (Relu)}`."""
    names = []
    for label in labels:
        match = re.fullmatch(r"node '(.*)' \((\w+)\)", label, re.DOTALL)
        name, op = match.groups() if match else (label, "")
        names.append(name if op in name else f"{name} ({op})")
    folder = names[0].rpartition("/")[0] if len(names) > 1 else ""
    while folder and not all(name.startswith(f"{folder}/") for name in names):
        folder = folder.rpartition("/")[0]
    return f"{folder}/{{{', '.join(name[len(folder) + 1 :] for name in names)}}}" if folder else ", ".join(names)
