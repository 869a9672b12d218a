"""Code generators: from flat kernels and a Plan to what a device runs."""

from typing import NoReturn

from tilewright.ir.index import Checked


def no_checks(atom: Checked) -> NoReturn:
    """Stands for the code of a range check, where an index can have none."""
    raise AssertionError("a checked index can stand only inside a store")
