"""Times `import tilewright` and `tilewright --help` against `import numpy`, each as a whole process."""

import argparse
import importlib.metadata
import statistics
import subprocess
import sys
import time
from pathlib import Path

import tables

ROUNDS = 31
COMMANDS = {
    "import numpy": [sys.executable, "-c", "import numpy"],
    "import tilewright": [sys.executable, "-c", "import tilewright"],
    "tilewright --help": [str(Path(sys.executable).with_name("tilewright")), "--help"],
}


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables.add_options(parser)
    args = parser.parse_args()
    print("plugins:", *sorted(point.name for point in importlib.metadata.entry_points(group="tilewright")))
    rounds = [[*map(seconds, COMMANDS.values())] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    table = tables.Table("Command", "Time, ms", "Over `import numpy`")
    for name, median in zip(COMMANDS, medians, strict=True):
        table.add(f"`{name}`", f"{median * 1000:.0f}", f"{median / medians[0]:.2f}")
    table.show()
    tables.record(table, args)


if __name__ == "__main__":
    main()
