"""The commands that compile a model: `run` and `export`; and the options that they share with others."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tilewright.cli.terminal import print_table, progress_bar
from tilewright.errors import Error

if TYPE_CHECKING:
    from tilewright.ir.tensor import Array
    from tilewright.runtime.model import Model


def _parse_shapes(context: click.Context, option: click.Parameter, values: Sequence[str]) -> dict[str, list[int]]:
    shapes = {}
    for value in values:
        name, _, sizes = value.rpartition("=")
        parts = re.split(r"[,x]", sizes.strip("[]() ").rstrip(","))
        if not name or not all(part.strip().isdecimal() for part in parts):
            raise click.BadParameter(f"expected NAME=SIZES, such as x=1,3,224,224, got '{value}'")
        shapes[name] = [int(part) for part in parts]
    return shapes


def input_options(function: Callable[..., None]) -> Callable[..., None]:
    more = click.option("-i", "--input", "more_inputs", multiple=True, metavar="[NAME=]FILE", help="Another of INPUTS.")
    return click.argument("inputs", nargs=-1)(more(function))


def model_options(function: Callable[..., None]) -> Callable[..., None]:
    records = click.option("--records", type=click.Path(readable=False), help="A log from 'tilewright tune' to apply.")
    return target_options(records(function))


def target_options(function: Callable[..., None]) -> Callable[..., None]:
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
        click.option("--winograd/--no-winograd", default=True, help="Let 3x3 convolutions save multiplications."),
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


def open_model(model: Path, options: dict[str, Any]) -> Model:
    if os.path.isdir(model):
        from tilewright.runtime.exported import load

        source = click.get_current_context().get_parameter_source
        fixed = "target", "precision", "winograd", "shapes", "records"
        if any(source(name) is not click.core.ParameterSource.DEFAULT for name in fixed):
            raise click.UsageError("an export has its target, precision and shapes already, and its kernels")
        return load(model, device=options["device"], threads=options["threads"])
    from tilewright.compiler.models import compile

    with progress_bar() as report:
        return compile(model, **options, progress=report)


@click.command()
@model_options
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--name", help="What the files and the C functions are called. By default, as the model's file is.")
def export(model: Path, output: Path, name: str | None, **options: Any) -> None:
    """Compile a model ahead of time, for a C program or for tilewright.load."""
    from tilewright import exporting

    with progress_bar() as report:
        paths = exporting.export(model, output, **options, name=name, progress=report)
    print_table(["file", "bytes"], [(path, f"{path.stat().st_size:,}") for path in paths])


@click.command()
@model_options
@input_options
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
    compiled = open_model(model, options)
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
