"""The `tilewright` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import sys

import click

from tilewright.errors import Error
from tilewright.tools.cli.bench import bench
from tilewright.tools.cli.check import check
from tilewright.tools.cli.exports import export, kernels
from tilewright.tools.cli.inspect import inspect
from tilewright.tools.cli.listings import cache, doctor, targets, templates
from tilewright.tools.cli.run import run
from tilewright.tools.cli.terminal import printable
from tilewright.tools.cli.tune import tune
from tilewright.version import __version__


@click.group(
    commands=[run, bench, inspect, tune, export, kernels, targets, templates, doctor, check, cache],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="tilewright")
def command() -> None:
    """Compile ONNX models to fast native code, and run them."""


def main() -> None:
    try:
        command(prog_name="tilewright")
    except Error as problem:
        click.echo(f"error: {printable(str(problem))}", err=True)
        sys.exit(1)
