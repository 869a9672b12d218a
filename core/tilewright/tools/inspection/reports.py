"""Compiles a model afresh for its `Report`, and gives the names by which the tools show a report's kernels."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tilewright.compiler.keeping import Observed
from tilewright.compiler.pipeline import compile_with_report
from tilewright.compiler.progress import Progress
from tilewright.compiler.records import Choices
from tilewright.compiler.report import FusedKernel, Report
from tilewright.compiler.steering import Steering
from tilewright.dispatch import plugins
from tilewright.dispatch.knobs import Config
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.graph.divide import Divided
from tilewright.graph.graph import Graph, call_of
from tilewright.ir.tensor import Array, Call
from tilewright.runtime.options import Options
from tilewright.runtime.plan import RunPart, While, input_buffer, walk
from tilewright.runtime.sizes import Sizes


def report_on(
    model: Graph | Divided, options: Options, progress: Progress | None = None, keep_results: bool = False
) -> Report:
    backend, target = plugins.installed().resolve(options)
    if backend.codegen is None:
        raise Error(f"target '{options.target}' has no kernels to show; use 'cpu'")
    steering = Steering(choices=Choices.of(options, target), keeps_results=keep_results)
    return compile_with_report(model, backend, target, steering, progress)


def observed(report: Report, results: Mapping[str, Array]) -> Sequence[Observed | None]:
    """Return what each part had in a run of a model that was compiled to keep its kernels' results."""
    assert report.kept is not None
    return report.kept.observed(results)


def sizes_by_part(report: Report, feeds: Mapping[str, Array]) -> list[Sizes | None]:
    """Return the sizes of each part in a run. They are None for a part in a loop, or one that earlier parts size."""
    model = report.model
    inputs = {input_buffer(position): feeds[info.name] for position, info in enumerate(model.whole.given_inputs)}
    initial = Sizes.of_inputs(model.whole, *(array.shape for array in inputs.values()))
    found: list[Sizes | None] = [None] * len(model.parts)
    for statement, enclosing in walk(model.body):
        if not isinstance(statement, RunPart) or any(isinstance(outer, While) for outer in enclosing):
            continue
        graph = model.parts[statement.number]
        if initial.values.keys() >= set(graph.inherited) and (not graph.counts or inputs.keys() >= graph.inputs.keys()):
            sizes = initial
            for dim, count in graph.counts.items():
                (value,) = evaluate([count], {x: inputs[name] for name, x in graph.inputs.items()}, sizes.values)
                sizes = sizes.updated({dim: int(value)})
            found[statement.number] = sizes
    return found


def nodes_of(kernel: FusedKernel) -> list[str]:
    """The file's nodes that a kernel computes. One that the compiler made up goes by its operators."""
    calls = [call_of(node) for node in kernel.group.nodes]
    return list(dict.fromkeys(label for call in calls for label in labels_of(call))) or [call.op for call in calls]


def labels_of(call: Call) -> list[str]:
    """An operator that was gathered from several nodes has all their labels."""
    return re.split(r"(?<=\)), (?=node )", call.label) if call.label else []


def templates_of(kernel: FusedKernel) -> str:
    return " + ".join(dict.fromkeys(use.owner.full_name for use in kernel.source.uses))


def config_of(kernel: FusedKernel) -> Config:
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
