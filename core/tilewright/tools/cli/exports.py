"""The commands that write a folder: `export` and `kernels`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tilewright.tools.cli.options import RECORDS, SEED, TARGET, model_options
from tilewright.tools.cli.terminal import print_table


@click.command()
@model_options
@RECORDS
@SEED
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--name", help="What the files and the C functions are called. By default, as the model's file is.")
def export(model: Path, output: Path, **options: Any) -> None:
    """Compile a model ahead of time, for a C program or for tilewright.load."""
    from tilewright.tools import exporting

    _write(exporting.export, model, output, options)


@click.command()
@click.argument("spec", type=click.Path(path_type=Path, readable=False))
@TARGET
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--name", help="What the files and the C functions are called. By default, as the spec's file is.")
@click.option("--threads", type=click.IntRange(min=1), help="How many to plan for. Any number may run the kernels.")
@click.option("--list", "only_list", is_flag=True, help="Print the names of the variants, and build nothing.")
def kernels(spec: Path, output: Path | None, only_list: bool, **options: Any) -> None:
    """Build the convolutions that a TOML file lists into a static library, with sizes as arguments."""
    from tilewright.tools.kernel_library import export_kernels, read_spec

    if only_list:
        click.echo("\n".join(variant.name for variant in read_spec(spec)))
        return
    if output is None:
        raise click.UsageError("name the folder to write with -o")
    _write(export_kernels, spec, output, options)


def _write(exporter: Callable[..., list[Path]], source: Path, folder: Path, options: dict[str, Any]) -> None:
    from tilewright.terminal import progress_bar

    with progress_bar() as report:
        paths = exporter(source, folder, **options, progress=report)
    print_table(["file", "bytes"], [(path, f"{path.stat().st_size:,}") for path in paths])
