"""The `run` command."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tilewright.errors import Error
from tilewright.tools.cli.options import RECORDS, SEED, input_options, model_options
from tilewright.tools.cli.terminal import print_table

if TYPE_CHECKING:
    from tilewright.ir.tensor import Array
    from tilewright.runtime.model import Model


def open_model(model: Path, options: dict[str, Any]) -> Model:
    """Open a model or an export. The commands' files hold only arrays, so a sequence is seen as its tensors."""
    from tilewright.runtime.containers import WithContainers

    opened = _load_or_compile(model, options)
    return opened.inner if isinstance(opened, WithContainers) else opened


def _load_or_compile(model: Path, options: dict[str, Any]) -> Model:
    """Load an export if the path is a folder, and otherwise compile the model."""
    if os.path.isdir(model):
        from tilewright.runtime.exported import load

        source = click.get_current_context().get_parameter_source
        fixed = "target", "precision", "winograd", "shapes", "records"
        if any(source(name) is not click.core.ParameterSource.DEFAULT for name in fixed):
            raise click.UsageError("an export has its target, precision and shapes already, and its kernels")
        return load(model, device=options["device"], threads=options["threads"], seed=options["seed"])
    from tilewright.compiler.models import compile

    return compile(model, **options, progress=True)


@click.command()
@model_options
@RECORDS
@SEED
@input_options
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A .npz file, or a .npy for a single output.")
def run(model: Path, inputs: tuple[str, ...], output: Path | None, **options: Any) -> None:
    """Run a model or an export once, and summarise or save its outputs.

    Each of INPUTS is a .npz file of arrays by name, NAME=FILE.npy, or just FILE.npy for the next input in order.
    """
    from tilewright.tools.cli import arrays

    if output is not None:
        arrays.check_destination(output, (".npy", ".npz"), model, inputs, options["records"])
    given = arrays.read(inputs)
    compiled = open_model(model, options)
    if output is not None and output.suffix == ".npy" and len(compiled.outputs) != 1:
        raise Error(
            f"{output}: a .npy file holds one array, but the model has {len(compiled.outputs)} outputs; use .npz"
        )
    results = compiled.run(arrays.as_feeds(given, compiled.inputs))
    if output is not None:
        arrays.write(output, results)
    rows = [(name, array.dtype, list(array.shape), *_statistics(array)) for name, array in results.items()]
    print_table(["output", "dtype", "shape", "min", "mean", "max"], rows)


def _statistics(array: Array) -> list[str]:
    import numpy as np

    if not array.size:
        return ["-"] * 3
    with np.errstate(all="ignore"):
        return [f"{value:.6g}" for value in (array.min(), array.mean(dtype=float), array.max())]
