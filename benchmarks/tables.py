"""The measured tables of the docs. A benchmark prints its table, and with `--record NAME` also writes it to its page.

The page is docs/performance.md, unless the benchmark names another.

A table's place in the page lies between the lines `<!-- table: NAME -->` and `<!-- end of table -->`. Recording
replaces all that is between them, so a table always comes from one run, and the line under it says on what.
"""

import argparse
import importlib.metadata
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
TIMES = "\N{MULTIPLICATION SIGN}"

_PLACE = re.compile(r"^<!-- table: (?P<name>\S+) -->\n(?P<text>.*?)^<!-- end of table -->$", re.MULTILINE | re.DOTALL)
_PACKAGE_TITLES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
_EXTENSION_TITLES = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_vnni": "VNNI", "asimddp": "dot products"}


class Table:
    """A Markdown table. Its first `labels` columns name a row, and the others hold figures."""

    def __init__(self, *header: str, labels: int = 1) -> None:
        alignments = ["---"] * labels + ["--:"] * (len(header) - labels)
        self._columns = len(header)
        self._lines = [_line(header), _line(alignments)]
        self._printed = 0

    def add(self, *cells: object) -> None:
        if len(cells) != self._columns:
            raise ValueError(f"a row of this table needs {self._columns} cells, not {len(cells)}: {cells}")
        self._lines.append(_line(cells))

    def show(self) -> None:
        """Print the lines that have not been printed yet, so that a long benchmark shows each row as it ends."""
        for line in self._lines[self._printed :]:
            print(line, flush=True)
        self._printed = len(self._lines)

    def __str__(self) -> str:
        return "\n".join(self._lines)


def _line(cells: Sequence[object]) -> str:
    return "|" + "".join(f" {cell} |" if str(cell) else " |" for cell in cells)


def figure(value: float) -> str:
    """A time or a size, with three significant digits or as a whole number."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def speed(ratio: float) -> str:
    return f"{ratio:.2f}{TIMES}"


def error(distance: float) -> str:
    """A relative error, such as 2e-6."""
    return f"{distance:.0e}".replace("e-0", "e-") if distance else "0"


def names(page: Path | None = None) -> list[str]:
    """The names of the tables that have a place in the page."""
    return [place["name"] for place in _PLACE.finditer((page or PAGE).read_text(encoding="utf-8"))]


def add_options(parser: argparse.ArgumentParser, page: Path | None = None) -> None:
    """Add `--record` and `--hardware`. A name that the page lacks is refused before anything is measured."""
    page = page or PAGE
    parser.set_defaults(page=page)
    parser.add_argument("--record", metavar="TABLE", choices=names(page), help=f"write to this table of {page}")
    parser.add_argument("--hardware", help="how the recorded table names this machine; by default, as the system does")


def record(
    table: Table,
    args: argparse.Namespace,
    *,
    threads: int | None = None,
    packages: Sequence[str] = (),
    others: Sequence[str] = (),
    part: str = "",
) -> None:
    """Write the table to the place that `--record` names, if that option was given.

    The versions of `packages` are noted under it, and so are `others`, which name the versions of packages in another
    environment. A benchmark's second table names a `part`. That table is written to the place `NAME-PART`, and
    only if the page has such a place.
    """
    name = f"{args.record}-{part}" if part else args.record
    if args.record is None or (part and name not in names(args.page)):
        return
    facts = [f"Measured on {args.hardware or _this_machine()}"]
    if threads is not None:
        facts.append("on one thread" if threads == 1 else f"on {threads} threads")
    versions = [f"{_PACKAGE_TITLES.get(each, each)} {importlib.metadata.version(each)}" for each in packages]
    if versions := [*versions, *others]:
        facts.append(f"with {' and '.join(versions)}")
    if commit := _commit():
        facts.append(f"at commit {commit}")
    place = _find(args.page, name)
    before = place.string[: place.start("text")]
    after = place.string[place.end("text") :]
    args.page.write_text(f"{before}\n{table}\n\n{', '.join(facts)}.\n\n{after}", encoding="utf-8")
    print(f"Recorded the table '{name}' in {args.page}.")


def read(name: str, page: Path | None = None) -> list[dict[str, str]]:
    """The rows of a table in the page, each as a dictionary from a column's title to its cell."""
    lines = _find(page or PAGE, name)["text"].splitlines()
    rows = [[cell.strip() for cell in line[1:-1].split("|")] for line in lines if line.startswith("|")]
    return [dict(zip(rows[0], row, strict=True)) for row in rows[2:]]


def _find(page: Path, name: str) -> re.Match[str]:
    for place in _PLACE.finditer(page.read_text(encoding="utf-8")):
        if place["name"] == name:
            return place
    raise ValueError(f"{page} has no table '{name}'; its tables are {', '.join(names(page))}")


def _this_machine() -> str:
    """A virtual machine often hides its processor's full name, so the family and the extensions are given too."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^([^\t\n:]+)\t*: (.*)$", text, re.MULTILINE))
    flags = fields.get("flags", fields.get("Features", "")).split()
    details = [f"family {fields['cpu family']}"] if "cpu family" in fields else []
    details += [title for flag, title in _EXTENSION_TITLES.items() if flag in flags]
    processor = fields.get("model name", os.uname().machine)
    return f"{os.cpu_count()} cores of {processor}" + (f" ({', '.join(details)})" if details else "")


def _commit() -> str:
    """The checkout's commit, or an empty string where there is no git or no repository."""
    try:
        done = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=PAGE.parent, capture_output=True, text=True)
    except FileNotFoundError:
        return ""
    return done.stdout.strip()
