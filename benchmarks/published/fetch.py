"""Download the published files that a folder lacks, and write each model's feeds there."""

import argparse
import pickle
import sys
from pathlib import Path

from published import catalogue
from published.sources import MissingFile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", type=catalogue.named, help="by default, all")
    args = parser.parse_args()
    missing = []
    for entry in args.models or catalogue.ENTRIES.values():
        try:
            path = entry.source.fetch(args.folder)
            feeds = entry.make_feeds(args.folder)
        except MissingFile as problem:
            missing.append(f"{entry.name}: {problem}")
            continue
        entry.feeds_path(args.folder).parent.mkdir(exist_ok=True)
        entry.feeds_path(args.folder).write_bytes(pickle.dumps(feeds))
        print(f"{entry.name}: {path}", flush=True)
    if missing:
        sys.exit("\n".join(missing))


if __name__ == "__main__":
    main()
