"""The arguments and options that several commands take."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

_Command = Callable[..., None]

TARGET = click.option("-t", "--target", default="cpu", show_default=True, help="See 'tilewright targets'.")
DEVICE = click.option("--device", help="An index, a name or 'emulated'. See 'tilewright doctor'.")
PRECISION = click.option(
    "--precision",
    type=click.Choice(["float32", "float16", "int8"]),
    default="float32",
    help="With float16, tensors are stored in 16 bits. With int8, products are quantised where that is faster.",
)
RECORDS = click.option("--records", type=click.Path(readable=False), help="A log from 'tilewright tune' to apply.")
SEED = click.option("--seed", type=click.IntRange(0, 2**64 - 1), help="Make the values of random operators repeatable.")
JSON = click.option("--json", "as_json", is_flag=True, help="Print the same as JSON.")


def _parse_shapes(context: click.Context, option: click.Parameter, values: Sequence[str]) -> dict[str, list[int]]:
    shapes = {}
    for value in values:
        name, _, sizes = value.rpartition("=")
        parts = re.split(r"[,x]", sizes.strip("[]() ").rstrip(","))
        if not name or not all(part.strip().isdecimal() for part in parts):
            raise click.BadParameter(f"expected NAME=SIZES, such as x=1,3,224,224, got '{value}'")
        shapes[name] = [int(part) for part in parts]
    return shapes


def model_options(command: _Command) -> _Command:
    """Add the model argument, and the options that say how to compile it."""
    options = [
        click.argument("model", type=click.Path(path_type=Path, readable=False)),
        TARGET,
        DEVICE,
        PRECISION,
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
        command = option(command)
    return command


def input_options(command: _Command) -> _Command:
    """Add the INPUTS arguments and the `--input` option. The command receives both together, as `inputs`."""

    @click.argument("inputs", nargs=-1)
    @click.option("-i", "--input", "more_inputs", multiple=True, metavar="[NAME=]FILE", help="Another of INPUTS.")
    @functools.wraps(command)
    def joining(inputs: tuple[str, ...], more_inputs: tuple[str, ...], **others: Any) -> None:
        command(inputs=inputs + more_inputs, **others)

    return joining
