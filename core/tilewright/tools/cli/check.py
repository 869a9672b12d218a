"""The command that runs the conformance kit."""

import sys
from collections import Counter
from typing import Any

import click

from tilewright.errors import printable
from tilewright.tools.cli.options import DEVICE, PRECISION
from tilewright.tools.cli.terminal import print_table


@click.command()
@click.argument("target")
@DEVICE
@PRECISION
@click.option("-k", "--only", multiple=True, metavar="PATTERN", help="Such as op, 'op/conv*' or template/mali.")
@click.option("--samples", type=click.IntRange(1, 10_000), default=6, show_default=True, help="For each template.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Draw other workloads and configs.")
@click.option("--small", is_flag=True, help="Keep workloads small, for a slow simulator.")
@click.option("--strict", is_flag=True, help="Fail a case that can check nothing.")
@click.option("--timeout", type=click.IntRange(1, 10**6), default=120, show_default=True, help="Seconds for each case.")
@click.option("--list", "only_list", is_flag=True, help="Print the cases' ids, and run nothing.")
def check(target: str, timeout: int, only_list: bool, **options: Any) -> None:
    """Check a target's operators, templates, fusion and small models against reference."""
    from tilewright.terminal import progress_bar
    from tilewright.testing import cases
    from tilewright.testing.isolation import outcomes

    listed = cases(target, **options)
    if only_list:
        click.echo("\n".join(printable(case.id) for case in listed))
        return
    counts = Counter[tuple[str, str]]()
    refusals = Counter[str]()
    with progress_bar("Checking") as report:
        results = outcomes(listed, timeout)
        for done, case in enumerate(listed):
            report(done, len(listed), case.id)
            verdict, notes = next(results)
            counts[case.id.partition("/")[0], verdict] += 1
            if verdict == "passed":
                refusals.update(note.partition(":")[0] for note in notes)
            else:
                text = f"FAILED {notes[0]}" if verdict == "failed" else f"unchecked {case.id}: {notes[0]}"
                print("\n".join(map(printable, text.split("\n"))), flush=True)

    verdicts = ("passed", "failed", "unchecked")
    kinds = dict.fromkeys(kind for kind, _ in counts)
    totals = [sum(counts[kind, verdict] for kind in kinds) for verdict in verdicts]
    rows = [(kind, *(counts[kind, verdict] for verdict in verdicts)) for kind in kinds]
    print_table(["cases", *verdicts], [*rows, ("all", *totals)])
    for reason, count in refusals.items():
        click.echo(f"drawn again {count} times because {reason}")
    if totals[1] or not totals[0]:
        sys.exit(1)
