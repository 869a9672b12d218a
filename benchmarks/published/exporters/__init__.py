"""Commands that write ONNX files with the real exporters. Each needs packages that conflict with another's."""

import argparse
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from published import catalogue
from published.sources import Export, export_folder

Writer = Callable[[Path], None]
"""Takes the path of the ONNX file to write. It may put other files beside that one, or in its place."""


def main(tool: str, writers: Mapping[str, Writer]) -> None:
    """Write the exports that the command line names, or else those that the catalogue needs from this tool."""
    parser = argparse.ArgumentParser(description=f"Write the exports of '{tool}' that a folder lacks.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(writers)}; by default, those of the catalogue")
    args = parser.parse_args()
    if unknown := set(args.names) - set(writers):
        parser.error(f"there is no export '{min(unknown)}'; the exports are {', '.join(writers)}")
    sources = [entry.source for entry in catalogue.ENTRIES.values()]
    catalogued = [source.name for source in sources if isinstance(source, Export) and source.tool == tool]
    for name in args.names or catalogued:
        destination = export_folder(args.folder, name)
        if not destination.exists():
            # The folder gets its name last, so that an interrupted export is not taken for a finished one.
            partial = destination.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            writers[name](partial / f"{name}.onnx")
            partial.rename(destination)
            print(f"Wrote {destination}.", flush=True)
