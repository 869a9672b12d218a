"""The commands that compile a model: `run`, `bench` and `export`."""

from __future__ import annotations

import json
import math
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tilewright.cli.terminal import print_table, progress_bar
from tilewright.errors import Error

if TYPE_CHECKING:
    from tilewright.ir.tensor import Array
    from tilewright.runtime.model import Model

_OPEN_BATCH, _OPEN_SIZE = 1, 128


def _parse_shapes(context: click.Context, option: click.Parameter, values: Sequence[str]) -> dict[str, list[int]]:
    shapes = {}
    for value in values:
        name, _, sizes = value.rpartition("=")
        parts = re.split(r"[,x]", sizes.strip("[]() ").rstrip(","))
        if not name or not all(part.strip().isdecimal() for part in parts):
            raise click.BadParameter(f"expected NAME=SIZES, such as x=1,3,224,224, got '{value}'")
        shapes[name] = [int(part) for part in parts]
    return shapes


def _input_options(function: Callable[..., None]) -> Callable[..., None]:
    more = click.option("-i", "--input", "more_inputs", multiple=True, metavar="[NAME=]FILE", help="Another of INPUTS.")
    return click.argument("inputs", nargs=-1)(more(function))


def _model_options(function: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.argument("model", type=click.Path(path_type=Path, readable=False)),
        click.option("-t", "--target", default="cpu", show_default=True, help="See 'tilewright targets'."),
        click.option("--device", help="An index, a name or 'emulated'. See 'tilewright doctor'."),
        click.option(
            "--precision",
            type=click.Choice(["float32", "float16"]),
            default="float32",
            help="With float16, tensors are stored as halves.",
        ),
        click.option("--threads", type=click.IntRange(min=1), help="By default, the physical cores available."),
        click.option(
            "--shape",
            "shapes",
            multiple=True,
            callback=_parse_shapes,
            metavar="NAME=SIZES",
            help="Fix an input's open sizes, such as x=1,3,224,224.",
        ),
    ]
    for option in reversed(options):
        function = option(function)
    return function


def _compile(model: Path, options: dict[str, Any]) -> Model:
    if os.path.isdir(model):
        from tilewright.runtime.exported import load

        source = click.get_current_context().get_parameter_source
        if any(source(name) is not click.core.ParameterSource.DEFAULT for name in ("target", "precision", "shapes")):
            raise click.UsageError("an export has its target, precision and shapes already")
        return load(model, device=options["device"], threads=options["threads"])
    from tilewright.compiler.models import compile

    with progress_bar() as report:
        return compile(model, **options, progress=report)


@click.command()
@_model_options
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--name", help="What the files and the C functions are called. By default, as the model's file is.")
def export(model: Path, output: Path, name: str | None, **options: Any) -> None:
    """Compile a model ahead of time, for a C program or for tilewright.load."""
    from tilewright import exporting

    with progress_bar() as report:
        paths = exporting.export(model, output, **options, name=name, progress=report)
    print_table(["file", "bytes"], [(path, f"{path.stat().st_size:,}") for path in paths])


@click.command()
@_model_options
@_input_options
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A .npz file, or a .npy for a single output.")
def run(
    model: Path, inputs: tuple[str, ...], more_inputs: tuple[str, ...], output: Path | None, **options: Any
) -> None:
    """Run a model or an export once, and summarise or save its outputs.

    Each of INPUTS is a .npz file of arrays by name, NAME=FILE.npy, or just FILE.npy for the next input in order.
    """
    from tilewright.cli import arrays

    inputs += more_inputs
    if output is not None:
        arrays.check_destination(output, [model, *(arrays.parse(argument)[1] for argument in inputs)])
    given = arrays.read(inputs)
    compiled = _compile(model, options)
    if output is not None and output.suffix == ".npy" and len(compiled.outputs) != 1:
        raise Error(
            f"{output}: a .npy file holds one array, but the model has {len(compiled.outputs)} outputs; use .npz"
        )
    results = compiled.run(arrays.as_feeds(given, [info.name for info in compiled.inputs]))
    if output is not None:
        arrays.write(output, results)
    rows = [(name, array.dtype, list(array.shape), *_statistics(array)) for name, array in results.items()]
    print_table(["output", "dtype", "shape", "min", "mean", "max"], rows)


def _statistics(array: Array) -> list[str]:
    import numpy as np

    with np.errstate(all="ignore"):
        return (
            [f"{value:.6g}" for value in (array.min(), array.mean(dtype=float), array.max())]
            if array.size
            else ["-"] * 3
        )


@click.command()
@_model_options
@_input_options
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=2.0, show_default=True, help="How long to keep timing."
)
@click.option("--profile", is_flag=True, help="On a GPU, also time each kernel.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def bench(
    model: Path,
    inputs: tuple[str, ...],
    more_inputs: tuple[str, ...],
    seconds: float,
    profile: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Time a model's compile, or an export's load, and its runs.

    INPUTS are as for 'run'. Any not given are made up: normal floats and zero integers, with an open first axis of 1
    and other open axes of 128.
    """
    import numpy as np

    from tilewright.cli import arrays

    given = arrays.read(inputs + more_inputs)
    start = time.perf_counter()
    compiled = _compile(model, options)
    ready = time.perf_counter() - start
    feeds = _complete(compiled, arrays.as_feeds(given, [info.name for info in compiled.inputs]))
    compiled.run(feeds)
    kernels = compiled.profile(feeds) if profile else []
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        compiled.run(feeds)
        times.append(1e3 * (time.perf_counter() - start))
    best, median, slow = np.quantile(times, [0, 0.5, 0.9]).tolist()
    shapes = {name: list(array.shape) for name, array in feeds.items()}
    if as_json:
        where = {
            "model": str(model),
            "target": compiled.target,
            "threads": compiled.threads,
            "processor": compiled.device,
        }
        figures = {"compile_s": ready, "runs": len(times), "median_ms": median, "best_ms": best, "p90_ms": slow}
        each = {"kernels": [kernel._asdict() for kernel in kernels]} if profile else {}
        click.echo(json.dumps({**where, "inputs": shapes, **figures, **each}, indent=2))
        return
    rows = [
        ("model", model),
        ("target", f"{compiled.target} on {compiled.device}, threads: {compiled.threads}"),
        ("inputs", ", ".join(f"{name} {shape}" for name, shape in shapes.items())),
        ("ready in", f"{ready:.2f} s"),
        ("median", f"{median:.3f} ms over {len(times)} runs (best {best:.3f}, 90th percentile {slow:.3f})"),
    ]
    print_table(["", ""], rows)
    if profile:
        print_table(["ms", "kernel", "nodes"], [(f"{1e3 * k.seconds:.3f}", k.kernel, k.label) for k in kernels])


def _complete(model: Model, feeds: dict[str, Array]) -> dict[str, Array]:
    """Make up the inputs that are missing, at the sizes that the given ones imply."""
    import numpy as np

    from tilewright.target import host

    sizes: dict[object, int] = {}
    for info in model.inputs:
        sizes.update(zip(info.shape, feeds[info.name].shape if info.name in feeds else (), strict=False))
    rng = np.random.default_rng(0)
    for info in model.inputs:
        if info.name not in feeds:
            shape = [
                size if isinstance(size, int) else sizes.setdefault(size, _OPEN_SIZE if axis else _OPEN_BATCH)
                for axis, size in enumerate(info.shape)
            ]
            if (size := 16 * math.prod(shape)) > host.memory_bytes():
                raise Error(host.too_large(size, f"a made-up input '{info.name}' of shape {shape}") + " (see --shape)")
            values = rng.standard_normal(shape) if info.dtype.is_float else np.zeros(shape)
            feeds[info.name] = values.astype(info.dtype.numpy)
    return feeds
