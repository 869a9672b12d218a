"""What a plugin supplies to have tilewright compile another kind of model."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tilewright.errors import Error
from tilewright.ir.dtype import DTypeLike, as_dtype
from tilewright.ir.index import Size
from tilewright.ir.tensor import Array, Constant, Tensor, as_shape
from tilewright.runtime.plan import TensorInfo

Shapes = Mapping[str, Sequence[Size]]
Settings = Mapping[str, str | int | float | None]


@dataclass(frozen=True)
class Source:
    """The bytes of a file. Every read gives those that the cache's key was made from, or raises a `tw.Error`."""

    size: int
    read: Callable[[int, int], bytes | memoryview]
    """Takes an offset and a length. It gives fewer bytes only at the end of the file."""


@dataclass(frozen=True)
class ModelFile(Source):
    """A model that was given as a path or as bytes. Its name is no part of the cache's key, so judge it by content."""

    origin: str
    """What errors should call it."""
    beside: Callable[[set[str]], Mapping[str, Source | str]]
    """Opens files by their paths from the model's folder. For one that cannot be opened, it gives the reason."""


@dataclass(frozen=True)
class FileWithSettings:
    """A model's file, to be read by the front end of this name. It is cached by its bytes and these settings."""

    path: str | os.PathLike[str]
    front_end: str
    settings: Settings = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in self.settings.items():
            if not isinstance(value, str | int | float | None):
                raise Error(f"setting '{name}' must be a string, a number or None, got {type(value).__name__}")


class Run(Protocol):
    """The run that a model is being compiled for. Later runs that give the same answers share the compile."""

    def sizes(self, inputs: tuple[TensorInfo, ...], sizes: Sequence[Size]) -> list[int]:
        """Return the values of some sizes, which follow from the shapes of these inputs."""

    def values(self, graph: Any) -> Array:
        """Return the one output of a graph that takes the model's inputs."""


@dataclass(frozen=True)
class ReadOptions:
    shapes: Shapes
    """The shapes to compile for, by the names of the inputs."""
    has_variants: bool = False
    """Whether a run that the graph does not suit can get another compile. That is not so for an export."""
    exact_shapes: bool = False
    """Whether the graph must assume nothing of its sizes."""
    run: Run | None = None
    front_end: str | None = None
    """The front end that a `FileWithSettings` names."""
    settings: Settings = field(default_factory=dict)
    """The settings of a `FileWithSettings`."""


@dataclass(frozen=True, kw_only=True)
class FrontEnd:
    """Reads one kind of model into a `tw.Graph`. It is given a `ModelFile`, or else the user's own object."""

    name: str
    takes: str
    """What it reads, as in "a GGUF file". The error for a model that nothing reads lists these."""
    accepts: Callable[[Any], bool]
    """Whether it reads this model. Every model is offered to it, so it should be quick and import nothing."""
    read: Callable[[Any, ReadOptions], Any]
    """Returns the graph. Its constants may read from the model's files later, when they are packed."""


def lazy_constant(shape: Sequence[int], dtype: DTypeLike, read: Callable[[], Array], name: str = "constant") -> Tensor:
    """Make a constant whose values are read each time that they are needed, so that few weights are in memory at once.

    `read` must give the same values every time.
    """
    tensor_shape = as_shape(shape, f"constant '{name}'")
    tensor_dtype = as_dtype(dtype)

    def read_checked() -> Array:
        array = read()
        if array.shape != tensor_shape or array.dtype != tensor_dtype.numpy:
            found = f"{array.dtype}{list(array.shape)}"
            raise Error(f"constant '{name}' is declared as {tensor_dtype}{list(tensor_shape)}, but was read as {found}")
        return array

    return Tensor(name, tensor_shape, tensor_dtype, Constant(read_checked))
