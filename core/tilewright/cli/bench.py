"""The `bench` command."""

from __future__ import annotations

import json
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tilewright.cli.models import input_options, model_options, open_model
from tilewright.cli.terminal import print_table
from tilewright.errors import Error

if TYPE_CHECKING:
    from tilewright.ir.tensor import Array
    from tilewright.runtime.model import Model

_OPEN_BATCH, _OPEN_SIZE = 1, 128


@click.command()
@model_options
@input_options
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
    compiled = open_model(model, options)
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
