"""The `inspect` command."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tilewright.errors import Error, printable
from tilewright.tools.cli.options import JSON, RECORDS, input_options, model_options
from tilewright.tools.cli.terminal import print_json, print_table, print_wide_table

if TYPE_CHECKING:
    from tilewright.runtime.options import Options
    from tilewright.runtime.plan import TensorInfo

_TEXTS = {"tree": "loop tree", "lowered": "lowered kernel", "code": "code", "assembly": "assembly"}


@click.command()
@model_options
@RECORDS
@input_options
@click.option("-k", "--kernel", "wanted", multiple=True, metavar="N|NAME", help="Only this kernel, or this node's.")
@click.option("--why", is_flag=True, help="Say why each template and rule was chosen or declined.")
@click.option("--tree", is_flag=True, help="Show the loop tree.")
@click.option("--lowered", is_flag=True, help="Show the lowered kernel.")
@click.option("--code", is_flag=True, help="Show the generated code: LLVM IR, OpenCL C or CUDA.")
@click.option("--assembly", is_flag=True, help="Show the assembly, for a CPU.")
@click.option("--verify", is_flag=True, help="Run it, and name the first kernel that differs from 'reference'.")
@click.option("--tolerance", type=click.FloatRange(min=0), help="For --verify. By default 1e-4, or 1e-2 with float16.")
@JSON
def inspect(
    model: Path,
    inputs: tuple[str, ...],
    shapes: dict[str, list[int]],
    wanted: tuple[str, ...],
    verify: bool,
    tolerance: float | None,
    as_json: bool,
    **rest: Any,
) -> None:
    """Show a model's fused kernels, and how each was made.

    INPUTS are for --verify, and are as for 'bench'. Without --verify nothing is run, so no device is needed.
    """
    from tilewright.compiler.models import as_graph
    from tilewright.runtime.options import Options
    from tilewright.terminal import progress_bar
    from tilewright.tools.cli import arrays
    from tilewright.tools.inspection import accuracy, reports
    from tilewright.tools.inspection.feeds import completed
    from tilewright.tools.inspection.kernels import Inspector

    if os.path.isdir(model):
        raise Error(f"{model}: it is a folder, and an export keeps no record of its compile; inspect the ONNX file")
    if not verify and (inputs or tolerance is not None):
        raise click.UsageError("inputs and --tolerance are for --verify; to fix open sizes, use --shape")
    parts = [part for part in ("why", *_TEXTS) if rest.pop(part)]
    options = Options.checked(**rest)
    given = arrays.read(inputs)
    graph = as_graph(model, shapes)
    with progress_bar() as progress:
        report = reports.report_on(graph, options if verify else _without_device(options), progress, verify)
    inspector = Inspector(report)
    signature = graph.signature()
    kernels = [inspector.describe(kernel, parts) for kernel in inspector.select(wanted)]
    found: dict[str, Any] = {
        "model": str(model),
        "target": str(report.target),
        "inputs": [_described(info) for info in signature.given_inputs],
        "outputs": [_described(info) | {"source": inspector.outputs()[info.name]} for info in signature.outputs],
        "weights_bytes": report.artifact.weights.size,
        "kernels": kernels,
    }
    check = None
    if verify:
        compiled = report.artifact.open(options.device)
        tolerance = accuracy.usual_tolerance(compiled, options.precision) if tolerance is None else tolerance
        feeds = completed(compiled.inputs, arrays.as_feeds(given, compiled.inputs))
        check = accuracy.verify(graph, report, compiled, feeds, tolerance)
        found |= {"tolerance": tolerance, "output_errors": check.outputs, "fault": check.fault}
        for kernel in kernels:
            kernel["error"] = check.kernels.get(kernel["number"])
    if as_json:
        print_json(found)
    elif parts or wanted:
        click.echo("\n".join(printable(line.expandtabs()) for line in _details(kernels)))
    else:
        _print_graph(found)
    if check is not None and check.fault is not None:
        raise Error(check.fault)
    if check is not None and not as_json:
        worst = max(check.kernels.values(), default=0)
        end = max(check.outputs.values())
        why = ", as quantising spreads each tie that goes the other way" if end > found["tolerance"] else ""
        click.echo(f"\nEvery kernel matches reference, to within {worst:.1e}. The outputs are within {end:.1e}{why}.")


def _described(info: TensorInfo) -> dict[str, Any]:
    return {"name": info.name, "dtype": info.dtype, "shape": info.shape}


def _error_text(error: float | None) -> str:
    return "not run" if error is None else f"{error:.1e}"


def _type(tensor: dict[str, Any]) -> str:
    return f"{tensor['dtype']}{list(tensor['shape'])}"


def _without_device(options: Options) -> Options:
    """Options that need no device.

    If the target cannot run here, they are those of an export for a typical device or for the emulator.
    """
    from tilewright.dispatch import plugins

    exports = [replace(options, is_export=True, device=device) for device in (None, "emulated")]
    for attempt in [options, *exports] if options.device is None else []:
        with contextlib.suppress(Error):
            plugins.installed().resolve(attempt)
            return attempt
    return options


def _print_graph(found: dict[str, Any]) -> None:
    from tilewright.tools.inspection.reports import brief

    kernels = found["kernels"]
    distinct = {tuple(kernel["launches"]) for kernel in found["kernels"]}
    summary = {
        "model": found["model"],
        "target": found["target"],
        "inputs": ", ".join(f"{x['name']}: {_type(x)}" for x in found["inputs"]),
        "outputs": ", ".join(f"{x['name']}: {_type(x)} = {x['source']}" for x in found["outputs"]),
        "kernels": f"{len(kernels)}, of which {len(distinct)} are distinct",
        "weights": f"{found['weights_bytes'] / 2**20:.1f} MB",
    }
    print_table(["", ""], summary.items())
    click.echo()

    def cells(kernel: dict[str, Any]) -> list[object]:
        error = [_error_text(kernel["error"])] if "error" in kernel else []
        reads, operators = ", ".join(kernel["reads"]), ", ".join(kernel["operators"])
        return [kernel["number"], *error, reads, _type(kernel), kernel["template"], operators, brief(kernel["nodes"])]

    figures = ["#", "error"] if "tolerance" in found else ["#"]
    print_wide_table([*figures, "reads", "result", "template", "operators", "nodes"], map(cells, kernels), figures)


def _details(kernels: list[dict[str, Any]]) -> Iterator[str]:
    from tilewright.tools.inspection.reports import brief, config_text

    first: dict[tuple[str, ...], int] = {}
    for n, kernel in enumerate(kernels):
        if n:
            yield ""
        yield f"kernel {kernel['number']}: {brief(kernel['nodes'])}"
        yield from (f"    {line}" for line in kernel["graph"])
        yield f"  by {kernel['template']}: {config_text(kernel['config']) or 'no knobs'}"
        if "error" in kernel:
            yield f"  error against reference: {_error_text(kernel['error'])}"
        for choice in kernel.get("why", ()):
            yield f"  for {choice['subject']}:"
            width = max(len(candidate["name"]) for candidate in choice["candidates"])
            for name, outcome, estimate, reason in (candidate.values() for candidate in choice["candidates"]):
                grounds = filter(None, ["" if estimate is None else f"estimate {estimate:.3g}", reason])
                yield f"    {name:{width}}  {outcome:11}  {'; '.join(grounds)}"
        twin = first.setdefault(tuple(kernel["launches"]), kernel["number"])
        for part in filter(kernel.__contains__, _TEXTS):
            if twin == kernel["number"]:
                yield f"  {_TEXTS[part]}:"
                yield from (f"    {line}" for line in kernel[part].splitlines())
            else:
                yield f"  {_TEXTS[part]}: that of kernel {twin}"
