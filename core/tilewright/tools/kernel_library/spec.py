"""Reads a spec, checks it, and multiplies its lists out into variants."""

import codecs
import contextlib
import difflib
import functools
import itertools
import math
import operator
import os
import reprlib
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.tools.kernel_library.variant import ACTIVATIONS, DTYPES, OPS, TILES, KernelVariant

Spec = str | os.PathLike[str] | Mapping[str, Any]
_MOST_VARIANTS = 1024
_EXAMPLE = 'a spec has one or more [[variant]] tables, each with at least op = "conv2d" and window = 3'


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Put `place` in front of the message of any error."""
    try:
        yield
    except Error as problem:
        raise Error(f"{place}: {problem}") from None


def read_spec(spec: Spec) -> dict[KernelVariant, str]:
    """The distinct variants, sorted by name, each with the place in the spec that first asks for it."""
    if not isinstance(spec, str | os.PathLike | Mapping):
        raise Error(f"a spec is the path of a TOML file, or a dict of the same form, got {type(spec).__name__}")
    source = "the spec" if isinstance(spec, Mapping) else os.fsdecode(spec)
    with blaming(source):
        document = spec if isinstance(spec, Mapping) else _load(Path(source))
        tables = document.get("variant", [])
        tables = [tables] if isinstance(tables, Mapping) else tables
        if strays := [key for key in document if key != "variant"]:
            raise Error(f"unknown key {reprlib.repr(strays[0])} at the top; {_EXAMPLE}")
        if not tables or not isinstance(tables, list | tuple) or not all(isinstance(t, Mapping) for t in tables):
            raise Error(f"it lists no variants; {_EXAMPLE}")
    found: dict[KernelVariant, str] = {}
    for number, table in enumerate(tables, start=1):
        op = table.get("op")
        place = f"{source}: variant {number}" + (f" ({op})" if isinstance(op, str) and op in OPS else "")
        with blaming(place):
            found = dict.fromkeys(_expand(table), place) | found
            if len(found) > _MOST_VARIANTS:
                raise Error(f"with it there are over {_MOST_VARIANTS:,} kernels; split the spec into several libraries")
    return dict(sorted(found.items(), key=lambda item: item[0].name))


def _load(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Only a comment can rightly hold more than ASCII, so its code page does not matter.
        return tomllib.loads(data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace"))
    except OSError as problem:
        raise Error(f"{problem.strerror}; expected the path of a TOML file") from None
    except (ValueError, RecursionError) as problem:
        raise Error(f"it is not valid TOML: {problem}") from None


def _expand(table: Mapping[str, Any]) -> Iterator[KernelVariant]:
    """The variants of one table, which are all the combinations of its choices."""
    choices = {}
    for key, value in table.items():
        _word(_READERS, key, "key")
        with blaming(f"key '{key}'"):
            choices[key] = _READERS[key](value)
    if missing := [key for key in ("op", "window") if key not in table]:
        raise Error(f"key '{missing[0]}' is missing; {_EXAMPLE}")
    if (count := math.prod(map(len, choices.values()))) > _MOST_VARIANTS:
        factors = " x ".join(f"{len(values)} '{key}'" for key, values in choices.items() if len(values) > 1)
        raise Error(f"{factors} make {count:,} kernels, and a library holds {_MOST_VARIANTS:,}; shorten the lists")
    for values in itertools.product(*choices.values()):
        fields = dict(zip(choices, values, strict=True))
        variant = KernelVariant(**{"compute_dtype": fields.get("dtype", KernelVariant.dtype), **fields})
        if variant.multiplier != 1 and not variant.is_depthwise:
            raise Error(f"key 'multiplier': only depthwise kernels have one; give {variant.op} a table of its own")
        if strays := [knob for knob in variant.config if (knob == "strip") != variant.is_depthwise]:
            fitting = "'strip'" if variant.is_depthwise else "'rows' and 'vectors'"
            raise Error(f"key 'tiles': {variant.op} has no '{strays[0]}'; it takes {fitting}")
        yield variant


def _each(read: Callable[[Any], Any], value: Any) -> list[Any]:
    """Read a value, or each value of a list, since a list is always a list of choices."""
    if isinstance(value, list | tuple) and not value:
        raise Error("an empty list makes no kernel; list a value, or leave the key out")
    return list(dict.fromkeys(map(read, value if isinstance(value, list | tuple) else [value])))


def _word(known: Collection[str], value: Any, what: str = "value") -> str:
    if isinstance(value, str) and value in known:
        return value
    close = difflib.get_close_matches(str(value).lower(), known, 1)
    hint = f"did you mean '{close[0]}'?" if close else f"use one of {', '.join(known)}"
    raise Error(f"unknown {what} {reprlib.repr(value)}; {hint}")


def _number(least: int, most: int, value: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and least <= operator.index(value) <= most:
            return operator.index(value)
    raise Error(f"expected a whole number from {least} to {most}, got {reprlib.repr(value)}")


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise Error(f"expected true or false, got {reprlib.repr(value)}")
    return value


def _sides(names: str, least: int, most: int, value: Any) -> list[Any]:
    """Read the choices for a key that has a number for each side.

    A choice is one number for all sides, or an inner list or a tuple with a number for each.
    """
    count = len(names.split())

    def read(choice: Any) -> tuple[int, ...]:
        listed = choice if isinstance(choice, list | tuple) else [choice] * count
        if len(listed) != count:
            raise Error(f"expected one number or [{names}], got {reprlib.repr(choice)}")
        return tuple(_number(least, most, number) for number in listed)

    is_flat = isinstance(value, list | tuple) and not any(isinstance(item, list | tuple) for item in value)
    choices = _each(read, [value] if is_flat and isinstance(value, tuple) else value)
    if is_flat and isinstance(value, list) and 1 < len(choices) < len(value):
        raise Error(
            f"{reprlib.repr(value)} is a list of choices, and repeats one; write [[{names}]] for a single value"
        )
    return choices


def _tiles(value: Any) -> list[Any]:
    def read(table: Any) -> tuple[tuple[int, ...], ...]:
        if not isinstance(table, Mapping):
            raise Error(f"expected a table such as {{rows = 4, vectors = 2}}, got {reprlib.repr(table)}")
        sizes = {_word(TILES, knob, "tile"): _each(functools.partial(_number, 1, 16), table[knob]) for knob in table}
        return tuple(itertools.product(*(sizes.get(knob, [0]) for knob in TILES)))

    return list(dict.fromkeys(itertools.chain(*_each(read, value))))


_READERS: dict[str, Callable[[Any], list[Any]]] = {
    "op": functools.partial(_each, functools.partial(_word, OPS)),
    **dict.fromkeys(("window", "strides", "dilations"), functools.partial(_sides, "height, width", 1, 64)),
    "pads": functools.partial(_sides, "top, left, bottom, right", 0, 4096),
    "multiplier": functools.partial(_each, functools.partial(_number, 1, 1024)),
    "bias": functools.partial(_each, _flag),
    "activation": functools.partial(_each, functools.partial(_word, ACTIVATIONS)),
    **dict.fromkeys(("dtype", "compute_dtype"), functools.partial(_each, functools.partial(_word, DTYPES))),
    "tiles": _tiles,
}
