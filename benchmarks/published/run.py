"""Run the models that `published.fetch` put in a folder, and compare each with ONNX Runtime at every feed.

The exit status is not 0 if a model is wrong or gives no result. Its row is recorded all the same, and says so.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import tables
from published import catalogue, engine
from published.entry import Entry

PAGE = tables.PAGE.with_name("published.md")
_LABELS = ("Model", "Job", "Exporter", "Source", "Result")
_FIGURES = ("Error", "Feeds", "Compiles", "First result, s", "Run, ms", "Speed")


def try_model(entry: Entry, folder: Path, settings: engine.Settings) -> tuple[dict[str, object], str | None]:
    """The cells that a model's row has measurements for, and what went wrong, if anything did."""
    files = (entry.source.path(folder), entry.feeds_path(folder))
    try:
        theirs = engine.measure("onnxruntime", *files, settings)
    except engine.Failure as failure:
        return {"Result": "Not tried"}, str(failure)
    try:
        ours = engine.measure("tilewright", *files, settings)
    except engine.Failure as failure:
        return {"Result": "**Fails**"}, str(failure)
    comparison = entry.comparison
    errors = [comparison.distance(got, want) for got, want in zip(ours.outputs, theirs.outputs, strict=True)]
    cells: dict[str, object] = {
        "Error": ", ".join(filter(None, [tables.error(max(errors)), comparison.label])),
        "Feeds": len(errors) - 1,
        "Compiles": ours.compiles,
        "First result, s": f"{ours.first_result_s:.1f}",
    }
    if max(errors) > comparison.tolerance:  # The speed of a wrong result is no figure to publish.
        fault = f"its runs are wrong by {', '.join(map(tables.error, errors))}; {comparison.tolerance} is allowed"
        return cells | {"Result": "**Wrong**"}, fault
    speed = tables.speed(theirs.run_s / ours.run_s)
    return cells | {"Result": "Right", "Run, ms": tables.figure(1e3 * ours.run_s), "Speed": speed}, None


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", type=catalogue.named, help="by default, all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long each engine is timed on a model")
    parser.add_argument("--limit", type=float, default=180, help="the seconds after which an engine is stopped")
    tables.add_options(parser, PAGE)
    args = parser.parse_intermixed_args(words)
    if args.models and args.record:
        parser.error("--record replaces the whole table, so it cannot go with the names of models")
    args.models = args.models or list(catalogue.ENTRIES.values())
    if missing := [entry.name for entry in args.models if not entry.feeds_path(args.folder).exists()]:
        parser.error(f"{args.folder} lacks {', '.join(missing)}; run `python -m published.fetch {args.folder}`")
    return args


def main(words: Sequence[str] | None = None) -> None:
    args = parse_arguments(words)
    settings = engine.Settings(args.threads, args.seconds, args.limit)
    table = tables.Table(*_LABELS, *_FIGURES, labels=len(_LABELS))
    faults = []
    for entry in args.models:
        cells, fault = try_model(entry, args.folder, settings)
        cells |= {"Model": f"`{entry.name}`", "Job": entry.job, "Exporter": entry.exporter, "Source": entry.source}
        table.add(*(cells.get(column, "") for column in (*_LABELS, *_FIGURES)))
        table.show()
        if fault is not None:
            faults.append(f"{entry.name}: {fault}")
    print(f"\n{len(args.models) - len(faults)} of {len(args.models)} models are right.")
    tables.record(table, args, threads=args.threads, packages=["onnxruntime"])
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
