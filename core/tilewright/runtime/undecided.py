"""What is known of a model that cannot be compiled until a run's inputs are seen."""

from tilewright.errors import Error
from tilewright.ir.index import dim
from tilewright.runtime.plan import Signature

ANY_RANK = (dim("..."),)
"""Stands for the shape of a tensor whose file does not give its rank."""


class Undecided(Error):
    """The inputs of a run decide a rank or a list of axes, or the file does not give their ranks."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.declared = Signature((), ())
        """The inputs and the outputs, as far as the file tells."""
