"""The `tune` command."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tilewright.errors import Error, printable
from tilewright.tools.cli.options import JSON, input_options, model_options
from tilewright.tools.cli.terminal import print_json, print_table, print_wide_table

if TYPE_CHECKING:
    from tilewright.tools.tuning import Tuning, TuningProgress

_LINE_EVERY_S = 30
_FILE = click.Path(exists=True, dir_okay=False)


def _parse_sizes(context: click.Context, option: click.Parameter, values: Sequence[str]) -> dict[str, list[int]]:
    sizes: dict[str, list[int]] = {}
    for value in values:
        name, _, numbers = value.rpartition("=")
        if not name.strip() or not re.fullmatch(r"\s*[0-9]{1,18}\s*(,\s*[0-9]{1,18}\s*)*,?", numbers):
            raise click.BadParameter(f"expected NAME=VALUES, such as sequence_length=16,128, got '{value}'")
        sizes.setdefault(name.strip(), []).extend(map(int, re.findall("[0-9]+", numbers)))
    return sizes


def _parse_time(context: click.Context, option: click.Parameter, value: str | None) -> float | None:
    from tilewright.tools.tuning.arguments import seconds_of

    try:
        return None if value is None else seconds_of(value, "it")
    except Error as problem:
        raise click.BadParameter(str(problem)) from None


@click.command()
@model_options
@input_options
@click.option("--log", required=True, type=click.Path(readable=False), help="The file to add to, and to resume from.")
@click.option(
    "--budget", default="5m", show_default=True, callback=_parse_time, metavar="TIME", help="Such as 90s or 1h."
)
@click.option("--trials", type=click.IntRange(min=0), help="Stop sooner, after so many.")
@click.option(
    "--size",
    "sizes",
    multiple=True,
    callback=_parse_sizes,
    metavar="NAME=VALUES",
    help="Tune an open size at these values, such as sequence_length=16,128. It stays open.",
)
@click.option("--search", type=click.Choice(["model", "random", "grid"]), default="model", show_default=True)
@click.option("--warm-start", multiple=True, metavar="LOG", help="Another log to learn from, of any model or device.")
@click.option("--seed", type=int, default=0, help="For the search.")
@click.option("--trial-limit", callback=_parse_time, metavar="TIME", help="By default, ten times a good trial's.")
@click.option("--cluster", metavar="ADDRESS", help="A Dask scheduler, whose workers run the trials.")
@click.option("--resource", help="What those workers declare. By default, the target's name.")
@click.option("--tls-ca-file", type=_FILE, help="For a tls:// address: the authority's certificate.")
@click.option("--tls-cert", type=_FILE, help="This machine's certificate.")
@click.option("--tls-key", type=_FILE, help="Its private key.")
@JSON
def tune(model: Path, inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Look for faster kernels on the device itself, and log them for --records.

    INPUTS are as for 'bench'. Ctrl-C loses only the trial in flight, and the same command goes on from there.
    """
    from tilewright.compiler.models import as_graph
    from tilewright.tools import tuning
    from tilewright.tools.cli import arrays
    from tilewright.tools.tuning.arguments import needing

    files = [options.pop(name) for name in ("tls_ca_file", "tls_cert", "tls_key")]
    if any(files) and not (options["cluster"] or "").startswith("tls://"):
        raise click.UsageError("the TLS files are for a --cluster whose address starts with tls://")
    subject: Any = model
    if given := arrays.read(inputs):
        subject = as_graph(model, options.pop("shapes"))
        options["inputs"] = arrays.as_feeds(given, subject.signature().given_inputs)
    try:
        with contextlib.ExitStack() as stack:
            if any(files):
                with needing("cluster"):
                    from tilewright.tools.tuning.cluster import connect
                options["cluster"] = connect(options["cluster"], *files)
                stack.callback(options["cluster"].close, timeout=2)
            result = tuning.tune(subject, **options, progress=stack.enter_context(_display(options["budget"])))
    except KeyboardInterrupt:
        click.echo(
            f"\nStopped. The trials so far are in {printable(options['log'])}. The same command goes on from there; "
            f"with --trials 0 it only checks their winners, which --records needs.",
            err=True,
        )
        sys.exit(130)
    if as_json:
        print_json({"model": str(model)} | asdict(result) | {"speedup": result.speedup, "trials": result.trials})
    else:
        _print(result, options["log"])


@contextlib.contextmanager
def _display(budget: float) -> Iterator[Callable[[TuningProgress], None]]:
    """Show progress on standard error: as a bar on a terminal, and otherwise as a line now and then."""
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

    from tilewright.tools.tuning import TuningProgress

    console = Console(stderr=True)
    latest = TuningProgress("starting", 0, 1)
    start = time.monotonic()
    next_line = start + _LINE_EVERY_S

    def figures() -> str:
        spent, whole = (f"{seconds // 60:.0f}:{int(seconds) % 60:02}" for seconds in (time.monotonic() - start, budget))
        return f"{spent} of {whole}, {latest.trials} trials, {latest.speedup:.3f}x so far"

    def render() -> Table:
        row = Table.grid(
            Column(), Column(), Column(no_wrap=True), Column(no_wrap=True, ratio=1), padding=(0, 1), expand=True
        )
        bar = ProgressBar(budget or 1, time.monotonic() - start, 20)
        row.add_row("Tuning", bar, figures(), Text(printable(latest.activity), "dim"))
        return row

    def report(progress: TuningProgress) -> None:
        nonlocal latest, next_line
        latest = progress
        if console.is_terminal:
            live.refresh()  # Only between trials, so that drawing disturbs no timing.
        elif time.monotonic() >= next_line:
            next_line += _LINE_EVERY_S
            click.echo(f"Tuning: {figures()}", err=True)

    class Warnings(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            console.print(Text(printable(record.getMessage())), soft_wrap=True)

    live = Live(console=console, get_renderable=render, auto_refresh=False, transient=True)
    logging.getLogger("tilewright").addHandler(handler := Warnings())
    try:
        with live if console.is_terminal else contextlib.nullcontext():
            yield report
    finally:
        logging.getLogger("tilewright").removeHandler(handler)


def _print(result: Tuning, log: str) -> None:
    from tilewright.tools.inspection.reports import brief, config_text

    def times(before: float | None, after: float | None) -> list[str]:
        if not before or not after:
            return ["-"] * 3
        return [f"{1e3 * before:.3f}", f"{1e3 * after:.3f}", f"{before / after:.2f}x"]

    rows = []
    for n, k in enumerate(result.kernels, 1):
        config = config_text(k.config) if k.is_tuned else "default"
        rows.append([n, k.uses, k.trials, *times(k.before_s, k.after_s), k.template, config, brief(k.nodes)])
    headings = ["#", "uses", "trials", "before ms", "after ms", "speed", "template", "config", "nodes"]
    if rows:
        print_wide_table(headings, rows, headings[:6])
        click.echo()
    ends = ", ".join(f"{count} {outcome}" for outcome, count in sorted(result.outcomes.items()))
    sizes = "; ".join(" ".join(f"{name}={value}" for name, value in each.items()) for each in result.sizes)
    kept = sum(kernel.is_tuned for kernel in result.kernels)
    advice = f"{kept} of {len(rows)} kernels have a record; apply them with --records {log}"
    summary = {
        "device": result.device,
        "sizes": sizes,
        "trials": f"{result.trials} in {result.elapsed_s:.0f} s" + (f" ({ends})" if ends else ""),
        "model": "{} ms before, {} ms after: {}".format(*times(result.before_s, result.after_s)),
        "log": advice if kept else "nothing beat the defaults, so it changes nothing",
    }
    print_table(["", ""], [(key, text) for key, text in summary.items() if text])
