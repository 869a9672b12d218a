"""The `tilewright` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

import click

from tilewright.errors import Error, printable
from tilewright.tools.cli.bench import bench
from tilewright.tools.cli.check import check
from tilewright.tools.cli.exports import export, kernels
from tilewright.tools.cli.inspect import inspect
from tilewright.tools.cli.listings import cache, doctor, targets, templates
from tilewright.tools.cli.run import run
from tilewright.tools.cli.tune import tune
from tilewright.version import __version__

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


_PLUGIN_COMMANDS = "tilewright.commands"
"""The group of entry points by which a plugin adds commands. Each is named for its command."""


class _Commands(click.Group):
    """Our commands, and then the plugins'. Running one of ours does not even look for theirs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *(point.name for point in _entry_points())})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        points = [point for point in _entry_points() if point.name == cmd_name]
        return _load_command(cmd_name, points) if points else None


@functools.cache
def _entry_points() -> list[EntryPoint]:
    from importlib.metadata import entry_points

    return list(entry_points(group=_PLUGIN_COMMANDS))


def _load_command(name: str, points: list[EntryPoint]) -> click.Command:
    """A command that cannot be loaded is still listed, and running it gives the reason."""
    try:
        if len(points) > 1:
            raise Error(f"both {points[0].value} and {points[1].value} have that name; uninstall one")
        loaded = points[0].load()
        if not isinstance(loaded, click.Command):
            raise Error(f"{points[0].value} is not a click command")
        return loaded
    except (Exception, SystemExit) as problem:
        reason = str(problem) if isinstance(problem, Error) else f"{type(problem).__name__}: {problem}"

    def refuse() -> None:
        raise Error(f"the plugin's command '{name}' failed to load: {reason}")

    settings = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, settings, refuse, help="(It failed to load.)", add_help_option=False)


@click.group(
    cls=_Commands,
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
