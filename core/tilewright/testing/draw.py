"""`Draw` gives a workload its seeded random choices, and keeps the inputs that the workload asks for."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tilewright.ir.dtype import DTypeLike, as_dtype
from tilewright.ir.index import Size, dim
from tilewright.ir.tensor import Array, Tensor, constant, placeholder

_T = TypeVar("_T")
ValueMaker: TypeAlias = Callable[[Sequence[int]], Any]
"""Makes an input's elements, for any shape that it may take."""
Maker: TypeAlias = Callable[["Draw"], Tensor | Sequence[Tensor]]
"""A workload: a function that asks a `Draw` for inputs, and returns one or more results of them."""


def random_array(rng: np.random.Generator, shape: Sequence[int], dtype: DTypeLike = "float32") -> Array:
    """An array of normally distributed floats, or of integers with one digit."""
    kind = as_dtype(dtype).numpy
    if kind.kind in "iub":
        return np.asarray(rng.integers(-9 if kind.kind == "i" else 0, 2 if kind == "bool" else 10, shape)).astype(kind)
    return np.asarray(rng.standard_normal(shape)).astype(kind)


class Draw:
    """A source of seeded choices and inputs. A workload takes one, and returns results of the inputs that it made."""

    def __init__(self, seed: int | Sequence[int], *, small: bool = False, symbolic: bool | None = None) -> None:
        self.rng = np.random.default_rng(seed)
        self.small = small
        self.symbolic = self.rng.random() < 0.3 if symbolic is None else symbolic
        """Whether the axes that may be open are in fact open in this draw."""
        self.inputs: list[Tensor] = []
        self.arrays: list[Array] = []
        self.sizes: dict[Size, int] = {}
        """The value that each open size has in `arrays`."""
        self._values: list[ValueMaker] = []

    def pick(self, *options: _T) -> _T:
        """Choose one of the options at random."""
        return options[self.rng.integers(len(options))]

    def flag(self) -> bool:
        return self.pick(False, True)

    def size(self, *options: int) -> int:
        """Choose one of these sizes, which must be in rising order. With `small`, choose from the first half."""
        return self.pick(*(options[: (len(options) + 1) // 2] if self.small else options))

    def floats(self) -> str:
        """Choose a float dtype, which is most often float32."""
        return self.pick(*["float32"] * 6, "float16", "float64")

    def data(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        open_axes: Container[int] = (),
        values: ValueMaker | None = None,
    ) -> Tensor:
        """Make a new input. Its `open_axes` may become symbolic, and those of the same size then share a symbol."""
        sizes = [dim(f"n{size}") if self.symbolic and n in open_axes else size for n, size in enumerate(shape)]
        self.sizes |= {size: value for size, value in zip(sizes, shape, strict=True) if not isinstance(size, int)}
        self.inputs.append(placeholder(sizes, dtype, f"x{len(self.inputs)}"))
        self._values.append(lambda shape: self._array(shape, dtype, values))
        self.arrays.append(self._values[-1](shape))
        return self.inputs[-1]

    def constant(self, shape: Sequence[int], dtype: DTypeLike = "float32", values: ValueMaker | None = None) -> Tensor:
        """Make a constant. Its elements are random, unless `values` gives them."""
        return constant(self._array(shape, dtype, values))

    def weights(self, shape: Sequence[int], dtype: DTypeLike = "float32", values: ValueMaker | None = None) -> Tensor:
        """Make a tensor that is usually a constant, and sometimes an input."""
        return self.constant(shape, dtype, values) if self.rng.random() < 0.8 else self.data(shape, dtype, (), values)

    def shapes_at(self, sizes: Mapping[Size, int]) -> list[list[int]]:
        """The shapes of the inputs, with these values for the open sizes."""
        return [[size if isinstance(size, int) else sizes[size] for size in x.shape] for x in self.inputs]

    def arrays_at(self, sizes: Mapping[Size, int]) -> list[Array]:
        """New data for the inputs, with these values for the open sizes."""
        return [values(shape) for values, shape in zip(self._values, self.shapes_at(sizes), strict=True)]

    def _array(self, shape: Sequence[int], dtype: DTypeLike, values: ValueMaker | None) -> Array:
        if values is None:
            return random_array(self.rng, shape, dtype)
        return np.array(values(shape), as_dtype(dtype).numpy, order="C")
