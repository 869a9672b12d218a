"""Gives each random node of a model a key of its own."""

import contextlib
import struct
from collections.abc import Iterator

import xxhash

from tilewright import ops
from tilewright.ir.dtype import DType
from tilewright.ir.tensor import Tensor, constant, placeholder
from tilewright.ops.random import random_key
from tilewright.runtime.plan import SEED_INPUT


class Draws:
    """Follows where the importer is in a model, since a random node's key depends on its place.

    A place is the names of the nodes that enclose it, and the iteration of each loop among them. It is the same whether
    or not a loop is unrolled, and whichever branches are known, so the values do not depend on how a model is compiled.
    """

    def __init__(self) -> None:
        self.inputs: dict[str, Tensor] = {}
        """The input that the model needs for its seed, once some node has drawn."""
        self._place: list[str | Tensor] = []

    @contextlib.contextmanager
    def within(self, step: str | Tensor) -> Iterator[None]:
        """Enter a node, by the name of its first output, or a loop's iteration, by its number."""
        self._place.append(step)
        try:
            yield
        finally:
            self._place.pop()

    def key(self, own_seed: float | None, part: int = 0) -> Tensor:
        """The key of the node that is being converted. A node that needs several asks for each part."""
        if not self.inputs:
            self.inputs[SEED_INPUT.name] = placeholder(SEED_INPUT.shape, SEED_INPUT.dtype, SEED_INPUT.name)
        of_run = self.inputs[SEED_INPUT.name]
        if own_seed is not None:
            (seed_bits,) = struct.unpack("Q", struct.pack("d", own_seed))
            of_run = ops.concat([constant([seed_bits], DType.UINT64), ops.slice(of_run, [1], [2])])
        names = [step for step in self._place if isinstance(step, str)]
        iterations = [step for step in self._place if isinstance(step, Tensor)]
        digest = xxhash.xxh3_64_intdigest(ascii([*names, part]).encode())
        return random_key([of_run, constant(digest, DType.UINT64), *iterations])
