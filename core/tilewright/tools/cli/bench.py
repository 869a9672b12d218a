"""The `bench` command."""

from __future__ import annotations

import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tilewright.errors import Error
from tilewright.tools.cli.options import JSON, RECORDS, SEED, input_options, model_options
from tilewright.tools.cli.run import open_model
from tilewright.tools.cli.terminal import print_json, print_table, print_wide_table

if TYPE_CHECKING:
    from tilewright.compiler.report import Report
    from tilewright.ir.tensor import Array
    from tilewright.runtime.model import Model
    from tilewright.tools.inspection.compare import Entrant
    from tilewright.tools.inspection.profile import Profile


@click.command()
@model_options
@RECORDS
@SEED
@input_options
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=2.0, show_default=True, help="How long to keep timing."
)
@click.option("--profile", is_flag=True, help="Also time each kernel, against the machine's measured peaks.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Write the profile as a page, with a plot."
)
@click.option("--compare", is_flag=True, help="Also race ONNX Runtime and OpenVINO, and check the outputs.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="For --compare. By default 1e-4; 1e-2 with float16; 0.1 with int8.",
)
@JSON
def bench(
    model: Path,
    inputs: tuple[str, ...],
    seconds: float,
    profile: bool,
    html: Path | None,
    compare: bool,
    tolerance: float | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time a model's compile, or an export's load, and its runs.

    INPUTS are as for 'run'. Any not given are made up: normal floats, and zero integers (ones in a mask), with an open
    first axis of 1 and other open axes of 128.
    """
    from tilewright.runtime.options import Options
    from tilewright.tools.cli import arrays
    from tilewright.tools.inspection.feeds import completed

    is_export = os.path.isdir(model)
    if is_export and (html or compare):
        raise click.UsageError("--html and --compare need the ONNX file, and not an export")
    if tolerance is not None and not compare:
        raise click.UsageError("--tolerance is for --compare")
    if html is not None:
        arrays.check_destination(html, (".html", ".htm"), model, inputs, options["records"])
    given = arrays.read(inputs)
    start = time.perf_counter()
    report = None
    if (profile or html) and not is_export:
        report, compiled = _report(model, **options)
    else:
        compiled = open_model(model, options)
    ready = time.perf_counter() - start
    feeds = completed(compiled.inputs, arrays.as_feeds(given, compiled.inputs))
    compiled.run(feeds)
    figures = {
        "model": str(model),
        "target": compiled.target,
        "threads": compiled.threads,
        "device": compiled.device,
        "stand_in": Options(compiled.target, 1, options["device"]).is_stand_in,
        "shapes": {name: list(array.shape) for name, array in feeds.items()},
        "ready_s": ready,
        **_time_runs(compiled, feeds, seconds),
    }
    kernels = _profile(compiled, feeds, seconds / 2, report, options) if profile or html else None
    entrants = _race(model, compiled, feeds, seconds, tolerance, options) if compare else []
    if as_json:
        engines = {"engines": [*map(asdict, entrants)]} if compare else {}
        print_json(figures | (kernels.to_json() if kernels else {}) | engines)
    else:
        print_table(["", ""], _summary(figures, kernels) + ([("page", str(html))] if html else []))
        if profile and kernels:
            _print_profile(kernels)
        if compare:
            _print_race(entrants)
    if html and kernels:
        _write_page(html, model.name, _summary(figures, kernels), kernels, entrants)
    if others := [entrant.engine for entrant in entrants if entrant.status == "differs"]:
        advice = "look for the kernel with 'tilewright inspect --verify', or raise --tolerance for a quantised model"
        if options["precision"] == "int8":
            advice = "leave out --precision int8, or raise --tolerance if that error suits your task"
        raise Error(f"our outputs differ from those of {' and '.join(others)}; {advice}")


def _report(model: Path, shapes: dict[str, list[int]], seed: int | None, **options: Any) -> tuple[Report, Model]:
    """Compile without the cache, to get the record of the compiler's choices that a profile needs."""
    from tilewright.compiler.models import as_graph
    from tilewright.runtime.options import Options
    from tilewright.terminal import progress_bar
    from tilewright.tools.inspection.reports import report_on

    with progress_bar() as progress:
        report = report_on(as_graph(model, shapes), Options.checked(**options), progress)
    compiled = report.artifact.open(options["device"])
    compiled.reseed(seed)
    return report, compiled


def _time_runs(model: Model, feeds: dict[str, Array], seconds: float) -> dict[str, float]:
    import numpy as np

    from tilewright.tools.inspection.timing import iterations, seconds_for

    times = [1e3 * seconds_for(model.run, feeds) for _ in iterations(seconds)]
    best, median, slow = np.quantile(times, [0, 0.5, 0.9]).tolist()
    return {"runs": len(times), "median_ms": median, "best_ms": best, "p90_ms": slow}


def _profile(
    model: Model, feeds: dict[str, Array], seconds: float, report: Report | None, options: dict[str, Any]
) -> Profile:
    from tilewright.runtime.options import Options
    from tilewright.tools.inspection.peaks import PeakMeter
    from tilewright.tools.inspection.profile import profile_model

    plain = Options.checked(options["target"], model.threads, options["device"])
    meter = None if report is None else PeakMeter(plain, report.target)
    return profile_model(model, feeds, seconds, report, meter)


def _race(
    path: Path, model: Model, feeds: dict[str, Array], seconds: float, tolerance: float | None, options: dict[str, Any]
) -> list[Entrant]:
    from tilewright.tools.inspection.accuracy import INT8_TOLERANCE, usual_tolerance
    from tilewright.tools.inspection.compare import Course, race

    # Whatever --shape tells our compiler, the peers are told too.
    fixed = {x.name: feeds[x.name].shape for x in model.inputs if options["shapes"] and feeds[x.name].shape == x.shape}
    plain = {x.name: feeds[x.name].astype(x.dtype.numpy, order="C") for x in model.inputs}
    course = Course(str(path), options | {"threads": model.threads}, fixed, plain)
    usual = INT8_TOLERANCE if options["precision"] == "int8" else usual_tolerance(model, options["precision"])
    return race(course, seconds, usual if tolerance is None else tolerance)


def _summary(figures: dict[str, Any], profile: Profile | None) -> list[tuple[str, str]]:
    """The rows of the table that `bench` always prints."""
    median = "{median_ms:.3f} ms over {runs} runs (best {best_ms:.3f}, 90th percentile {p90_ms:.3f})"
    rows = [
        ("model", figures["model"]),
        ("target", "{target} on {device}, threads: {threads}".format_map(figures)),
        ("inputs", ", ".join(f"{name} {shape}" for name, shape in figures["shapes"].items())),
        ("ready in", f"{figures['ready_s']:.2f} s"),
        ("median", median.format_map(figures)),
    ]
    if profile is not None and profile.peaks is not None:
        rows.append(("peaks", f"{profile.peaks.gflop_s:.1f} GFLOP/s and {profile.peaks.gb_s:.1f} GB/s, measured now"))
    if figures["stand_in"]:
        rows.append(("note", "this device is emulated, so these times mean nothing for a real one"))
    return rows


def _print_profile(profile: Profile) -> None:
    from tilewright.tools.inspection import tables

    click.echo()
    print_wide_table(*tables.kernels_table(profile))
    click.echo()
    if profile.peaks is None:
        click.echo("An export has no record of its templates or its work; profile its ONNX file to see them.")
    else:
        print_wide_table(*tables.templates_table(profile))
        click.echo("\n".join(["", *tables.NOTES]))


def _print_race(entrants: list[Entrant]) -> None:
    from tilewright.tools.inspection.tables import race_table

    click.echo()
    print_wide_table(*race_table(entrants))


def _write_page(
    path: Path, title: str, summary: list[tuple[str, str]], profile: Profile, entrants: list[Entrant]
) -> None:
    from tilewright.durable import replacing
    from tilewright.tools.inspection.page import page

    try:
        with replacing(path) as file:
            file.write(page(title, summary, profile, entrants).encode(errors="backslashreplace"))
    except OSError as problem:
        raise Error(f"{path}: cannot write it: {problem.strerror}") from None
