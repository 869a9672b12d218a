"""Makes a model give back what its kernels read and wrote, for the tools that check and tune single kernels.

Each such tensor is copied to a buffer of its own, and so are the sizes of the part that it belongs to. At the end of a
run those buffers become more outputs, as vectors. A part in a loop leaves what it had in its last iteration, and one
that never ran leaves empty vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from tilewright import ops
from tilewright.compiler.program import Program
from tilewright.ir.index import ZERO, Dim, Index, as_index, volume
from tilewright.ir.tensor import Array, Tensor
from tilewright.ops.sized import sizes as sizes_vector
from tilewright.runtime.plan import (
    Append,
    PlanStatement,
    Reserve,
    RunPart,
    SetSizes,
    Signature,
    Statements,
    TensorInfo,
    output_buffer,
)
from tilewright.runtime.planning import with_parts_replaced
from tilewright.runtime.sizes import Sizes


class Observed(NamedTuple):
    """What one part of a model had in a run."""

    tensors: dict[Tensor, Array]
    """Its inputs, and the results of its kernels."""
    sizes: Sizes


@dataclass(frozen=True)
class _Kept:
    tensor: Tensor
    name: str
    """The name of its buffer, and of the output."""
    length: Dim
    """Its number of elements when it was last copied."""


class KeptResults:
    def __init__(self) -> None:
        self._parts: dict[Program, list[_Kept]] = {}
        self._count = 0

    def keep(self, program: Program, tensor: Tensor, launch: Callable[[Tensor], object]) -> None:
        """Copy a tensor that the program has by now. `launch` adds the kernel of one node to the program."""
        self._add(program, tensor, ops.copy(tensor), launch)

    def end_part(self, program: Program, launch: Callable[[Tensor], object]) -> None:
        """Keep the program's sizes, after a 1 that shows that it ran."""
        vector = sizes_vector([1, *(dim.index for dim in program.signature.dims)])
        self._add(program, vector, vector, launch)

    def _add(self, program: Program, tensor: Tensor, node: Tensor, launch: Callable[[Tensor], object]) -> None:
        kept = _Kept(tensor, f"\0kept {self._count}", Dim(f"length of kept {self._count}"))
        self._count += 1
        launch(node)
        program.add_output(node, kept.name)
        self._parts.setdefault(program, []).append(kept)

    def added_to(self, signature: Signature, body: Statements) -> tuple[Signature, Statements]:
        """Return a model's signature and its statements, with the kept tensors as its last outputs."""
        every = [kept for part in self._parts.values() for kept in part]
        start = SetSizes(tuple(kept.length for kept in every), (ZERO,) * len(every))
        parts = []
        for number, part in enumerate(self._parts.values()):
            lengths = tuple(as_index(volume(kept.tensor.shape)) for kept in part)
            parts.append((RunPart(number), SetSizes(tuple(kept.length for kept in part), lengths)))

        # An output is allocated as soon as its size is known, so it has a size that is set only at the end.
        outputs = [TensorInfo(x.name, x.tensor.dtype, (Dim(f"final {x.length.name}").index,)) for x in every]
        final = tuple(cast(Dim, cast(Index, info.shape[0]).atom) for info in outputs)
        end: list[PlanStatement] = [SetSizes(final, tuple(kept.length.index for kept in every))]
        for position, info in enumerate(outputs, len(signature.outputs)):
            end.append(Reserve(output_buffer(position), info.bytes))
            end.append(Append(output_buffer(position), ZERO, info.name, info.bytes))
        counted = (*signature.counted, *((dim, "") for dim in final))
        longer = replace(signature, outputs=(*signature.outputs, *outputs), counted=counted)
        return longer, (start, *with_parts_replaced(body, parts), *end)

    def observed(self, results: Mapping[str, Array]) -> Sequence[Observed | None]:
        """Return what each part had in the run that gave these results; None for a part that did not run."""
        parts: list[Observed | None] = []
        for program, (*tensors, vector) in self._parts.items():
            values = results[vector.name].tolist()
            if not values:
                parts.append(None)
                continue
            sizes = Sizes(program.signature, dict(zip(program.signature.dims, values[1:], strict=True)), {})
            arrays = {x.tensor: results[x.name].reshape([sizes[size] for size in x.tensor.shape]) for x in tensors}
            parts.append(Observed(arrays, sizes))
        return parts
