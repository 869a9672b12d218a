"""Checks what `tw.tune` is given."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.index import Size
from tilewright.ir.tensor import Array, Counted
from tilewright.runtime.plan import Signature
from tilewright.runtime.sizes import Sizes
from tilewright.tools.inspection.feeds import completed

_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = r"(\d+\.?\d*|\.\d+)\s*(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?|$)\s*"
_MOST_SIZE_SETS = 16


def seconds_of(duration: object, what: str) -> float:
    """A duration in seconds, from a number or from text such as "90s", "5m" or "1h30m"."""
    seconds = math.nan
    if isinstance(duration, str) and re.fullmatch(f"(?:{_PART})+", text := duration.strip().lower()[:40]):
        seconds = sum(float(number) * _UNITS.get(unit[:1], 1) for number, unit in re.findall(_PART, text))
    elif isinstance(duration, int | float | np.number) and not isinstance(duration, bool):
        seconds = float(duration)
    if not 0 <= seconds < math.inf:
        raise Error(f"{what} must be a number of seconds, or a time such as '90s', '5m' or '1h30m', got {duration!r}")
    return seconds


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turn a failure to import an optional package into an error that says which extra to install."""
    try:
        yield
    except ImportError as problem:
        raise Error(
            f"tuning needs {problem.name}; install it by pip install '.[{extra}]' in tilewright's folder"
        ) from None
    except OSError as problem:
        raise Error(f"LightGBM does not load ({problem}); install OpenMP (libgomp1, or brew's libomp)") from None


def feeds_for(
    signature: Signature, sizes: Mapping[str, int | Iterable[int]] | None, inputs: Mapping[str, Any] | None
) -> list[tuple[dict[str, Array], dict[str, int]]]:
    """The inputs to time with, and the values of the open sizes, for each combination of the values in `sizes`."""
    if not isinstance(sizes, Mapping | None) or not isinstance(inputs, Mapping | None):
        raise Error("sizes and inputs must be dicts by name, such as {'sequence_length': [16, 128]}")
    dims = {dim.name: dim.index for dim in signature.dims if not isinstance(dim, Counted)}
    chosen: dict[Size, list[int]] = {}
    for name, values in (sizes or {}).items():
        if name not in dims:
            others = f"its open sizes are {', '.join(dims)}" if dims else "all its sizes are fixed"
            raise Error(f"the model has no open size {name!r}; {others}")
        listed = list(values) if isinstance(values, Iterable) else [values]
        if not listed or not all(hasattr(value, "__index__") and value > 0 for value in listed):
            raise Error(f"size '{name}' must be one or more whole numbers above 0, got {values!r}")
        chosen[dims[name]] = list(dict.fromkeys(map(int, listed)))
    if (count := math.prod(map(len, chosen.values()))) > _MOST_SIZE_SETS:
        raise Error(
            f"the sizes make {count} combinations, and each trial times them all; name {_MOST_SIZE_SETS} at most"
        )
    infos = {info.name: info for info in signature.given_inputs}
    given = {name: np.asarray(value) for name, value in (inputs or {}).items()}
    for name, array in given.items():
        if name not in infos:
            raise Error(f"the model has no input {name!r}; it takes {', '.join(map(str, infos.values()))}")
        if array.dtype.name != infos[name].dtype.numpy.name:
            raise Error(f"input '{name}' must be {infos[name].dtype}, got {array.dtype}; convert it")
        if clash := chosen.keys() & set(infos[name].shape):
            raise Error(f"input '{name}' sets the size '{clash.pop()}' already; give either that input or the size")
    found = []
    for values in itertools.product(*chosen.values()):
        feeds = completed(signature.given_inputs, given, dict(zip(chosen, values, strict=True)))
        known = Sizes.of_inputs(signature, *(feeds[name].shape for name in infos))
        found.append((feeds, {dim.name: value for dim, value in known.values.items()}))
    return found
