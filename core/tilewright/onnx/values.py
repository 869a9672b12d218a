"""What a name in an ONNX graph can stand for: a tensor, or a container of tensors."""

import abc
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from tilewright.ir.tensor import Tensor


class Container(abc.ABC):
    """A sequence, an optional or a map. It exists only in the importer, which lowers it to plain tensors."""

    kind: str
    """What messages call it, such as "a sequence"."""

    @property
    @abc.abstractmethod
    def tensors(self) -> Sequence[Tensor]:
        """The tensors that hold its contents."""


Value: TypeAlias = Tensor | Container


def kind_of(value: Value) -> str:
    return value.kind if isinstance(value, Container) else "a tensor"


def tensors_in(values: Iterable[Value | None]) -> list[Tensor]:
    """The tensors among these values, and those that hold the containers among them."""
    given = (value for value in values if value is not None)
    return [x for value in given for x in (value.tensors if isinstance(value, Container) else [value])]
