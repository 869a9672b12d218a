"""The format of a tuning log: JSON Lines, one record a line. See docs/tuning.md. It is only ever read as data."""

from __future__ import annotations

import codecs
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.dispatch.knobs import Candidate
from tilewright.errors import Error
from tilewright.runtime.options import LogFile, Options
from tilewright.target import Target

_FORMAT_VERSION = 1
START = '{"format"'
"""How every line that we write begins."""
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

TIMED = ("timed", "confirmed")
FAILED = ("refused", "wrong", "crashed", "timeout")
VERDICTS = ("kept", "dropped")

KernelShapes = tuple[tuple[int, ...], ...]


class DeviceKey(NamedTuple):
    """All that a kernel's time depends on besides the kernel. A record holds only where all of this is the same."""

    name: str
    target: str
    stand_in: bool
    threads: int
    """The number of threads on the host, which is 0 for a GPU."""
    precision: str
    winograd: bool

    @staticmethod
    def of(options: Options, target: Target) -> DeviceKey:
        threads = target.host_threads
        return DeviceKey(
            target.hardware, str(target), options.is_stand_in, threads, options.precision, options.winograd
        )

    def __str__(self) -> str:
        parts = [
            f"{self.target} on {'an emulator, ' if self.stand_in else ''}{self.name}",
            f"threads={self.threads}" if self.threads else "",
            "" if self.precision == "float32" else self.precision,
            "" if self.winograd else "no Winograd",
        ]
        return ", ".join(filter(None, parts))


class Record(NamedTuple):
    """A trial of one candidate for one kernel, or the verdict on a candidate after it ran in the whole model."""

    device: DeviceKey
    kernel: str
    shapes: tuple[KernelShapes, ...]
    """The shapes of the kernel's inputs and result, at each set of sizes that was timed."""
    candidate: Candidate
    outcome: str
    ratio: float | None
    """The candidate's time divided by that of the default config."""
    time: float
    note: str = ""

    def line(self) -> str:
        fields = {
            "format": _FORMAT_VERSION,
            "outcome": self.outcome,
            "ratio": self.ratio and float(f"{self.ratio:.4g}"),
            "template": self.candidate.name,
            "config": self.candidate.config,
            "kernel": self.kernel,
            "shapes": self.shapes,
            "device": self.device._asdict(),
            "time": round(self.time, 3),
        }
        return json.dumps(fields | ({"note": self.note} if self.note else {})) + "\n"


def parse(log: LogFile) -> tuple[list[Record], list[str]]:
    """The records of a log, and a warning if it has damaged lines. A last line that was cut short is not damage."""
    encoding = "utf-16" if log.data.startswith(UTF16_MARKS) else "utf-8"
    lines = log.data.decode(encoding, errors="replace").replace("\ufeff", "").split("\n")
    records = []
    damaged = []
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        # When logs are joined, a last line that has no end runs into the next log's first.
        parts = [line] if _decoded(line) is not None else line.replace(START, f"\n{START}").strip().split("\n")
        for part in parts:
            if (record := _record(_decoded(part), f"{log.path}, line {number}")) is not None:
                records.append(record)
            elif not is_torn(part) or (number < len(lines) and part is parts[-1]):
                damaged.append(number)
    return records, [_damage(log.path, sorted(set(damaged)))] if damaged else []


def is_torn(line: str) -> bool:
    """Whether a line is the start of a record whose writing was cut short."""
    return line[: len(START)] == START[: len(line)] and _decoded(line) is None


def _damage(path: str, numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return f"{path}: line {numbers[0]} is damaged, and is left out"
    listed = ", ".join(map(str, numbers[:5])) + (f" and {len(numbers) - 5} more" if len(numbers) > 5 else "")
    return f"{path}: lines {listed} are damaged, and are left out"


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _record(fields: Any, where: str) -> Record | None:
    """The record that a line's fields describe, or None if they are not valid. A newer format is an error."""
    try:
        if _typed(fields["format"], int) > _FORMAT_VERSION:
            raise Error(
                f"{where}: the record has format version {fields['format']}, and this release reads up to "
                f"{_FORMAT_VERSION}; upgrade tilewright, or use another log"
            )
        kinds = (str, str, bool, int, str, bool)
        device = DeviceKey(*map(_typed, map(fields["device"].__getitem__, DeviceKey._fields), kinds))
        shapes = tuple(tuple(tuple(_typed(n, int) for n in shape) for shape in each) for each in fields["shapes"])
        candidate = Candidate.of(_typed(fields["template"], str), _typed(fields["config"], dict))
        outcome = fields["outcome"]
        time = float(_typed(fields["time"], int, float))
        ratio = None if fields["ratio"] is None else float(_typed(fields["ratio"], int, float))
        has_ratio = 0 < ratio < math.inf if ratio is not None else outcome not in (*TIMED, "kept")
        if fields["format"] < 1 or outcome not in (*TIMED, *FAILED, *VERDICTS) or not has_ratio or math.isnan(time):
            return None
        note = _typed(fields.get("note", ""), str)
        return Record(device, _typed(fields["kernel"], str), shapes, candidate, outcome, ratio, time, note)
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError):
        return None


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError
    return value
