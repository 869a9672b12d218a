"""What is known of a model that cannot be compiled until some of its inputs are seen."""

from collections.abc import Iterable

from tilewright.errors import Error
from tilewright.runtime.plan import Signature

MOST_VALUES = 64
"""In an input that a model is specialised on."""


class Undecided(Error):
    """The values of some inputs decide a rank, axes or a shape; or the file does not give their ranks."""

    def __init__(self, message: str, values: Iterable[str] = (), ranks: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.values = frozenset(values)
        self.ranks = frozenset(ranks)
        self.declared = Signature((), ())
        """The inputs and the outputs, as far as the file tells."""
