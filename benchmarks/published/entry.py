"""One model of the catalogue."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from published.comparisons import FLOAT32, Comparison
from published.sources import Source

Feed = dict[str, Any]
"""The inputs of one run, by name."""


@dataclass(frozen=True)
class Entry:
    name: str
    job: str
    exporter: str
    """The tool that wrote the file."""
    source: Source
    make_feeds: Callable[[Path], list[Feed]]
    """Takes the folder of models. The first feed is the one that is timed, and the others change the open sizes."""
    comparison: Comparison = FLOAT32

    def feeds_path(self, folder: Path) -> Path:
        return folder / "feeds" / f"{self.name}.pickle"
