"""The command that builds a kernel library."""

from pathlib import Path
from typing import Any

import click

from tilewright.cli.terminal import print_table, progress_bar


@click.command()
@click.argument("spec", type=click.Path(path_type=Path, readable=False))
@click.option("-t", "--target", default="cpu", show_default=True, help="See 'tilewright targets'.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--name", help="What the files and the C functions are called. By default, as the spec's file is.")
@click.option("--threads", type=click.IntRange(min=1), help="How many to plan for. Any number may run the kernels.")
@click.option("--list", "only_list", is_flag=True, help="Print the names of the variants, and build nothing.")
def kernels(spec: Path, output: Path | None, only_list: bool, **options: Any) -> None:
    """Build the convolutions that a TOML file lists into a static library, with sizes as arguments."""
    from tilewright.kernel_library import export_kernels, read_spec

    if only_list:
        click.echo("\n".join(variant.name for variant in read_spec(spec)))
        return
    if output is None:
        raise click.UsageError("name the folder to write with -o")
    with progress_bar() as report:
        paths = export_kernels(spec, output, **options, progress=report)
    print_table(["file", "bytes"], [(path, f"{path.stat().st_size:,}") for path in paths])
