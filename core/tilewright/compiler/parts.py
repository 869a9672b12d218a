"""Compiles a model that has branches or loops, a part at a time. The parts share one block of weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import xxhash

from tilewright.compiler.pipeline import compile_with_report
from tilewright.compiler.program import room
from tilewright.compiler.records import Choices
from tilewright.compiler.steps import Argument, Packed
from tilewright.dispatch import plugins
from tilewright.graph.divide import Divided
from tilewright.ir.tensor import Array
from tilewright.lower import Stored
from tilewright.runtime import memory
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.flow import FlowExecutable
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options
from tilewright.runtime.plan import Plan


def compile_parts(
    model: Divided, options: Options, progress: Callable[[int, int, str], None] | None
) -> Artifact | Model:
    backend, target = plugins.installed().resolve(options)
    if backend.interpreter is not None:
        plan = Plan(model.signature, (), tuple(Plan(part.signature(), ()) for part in model.parts), model.main)
        sides = ((part.inputs, part.counts, part.outputs) for part in model.parts)
        executables = [backend.interpreter(*([*side.values()] for side in each)) for each in sides]
        return Model(model.signature, FlowExecutable(plan, executables), str(target), target.threads)
    weights, choices = _SharedWeights(), Choices.of(options, target)
    parts = [
        compile_with_report(part, backend, target, choices=choices, progress=progress, pack=weights.pack).artifact
        for part in model.parts
    ]
    plan = Plan(model.signature, (), tuple(part.plan for part in parts), model.main)
    code = {f"{n}.{name}": code for n, part in enumerate(parts) for name, code in part.code.items()}
    warnings = () if choices is None else choices.warnings()
    artifact = Artifact(plan, code, weights.joined(), str(target), target.threads, parts[0].loader, warnings=warnings)
    artifact.warn()
    return artifact


class _SharedWeights:
    """Weights that are packed to the same bytes are stored once."""

    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}
        self._pending: list[tuple[int, Array]] = []
        self._total = 0

    def pack(self, stored: Mapping[Argument, Stored]) -> tuple[Array, dict[Packed, int]]:
        offsets = {}
        for packed, form in stored.items():
            if isinstance(packed, Packed):
                data = np.ascontiguousarray(packed.value(), form.dtype.numpy).reshape(-1).view(np.uint8)
                if (key := xxhash.xxh3_128_digest(data.data)) not in self._offsets:
                    self._offsets[key] = self._total
                    self._pending.append((self._total, data))
                    self._total += room(data.size).const
                offsets[packed] = self._offsets[key]
        return np.empty(0, np.uint8), offsets

    def joined(self) -> Array:
        weights = memory.allocate(self._total, "the weights")
        while self._pending:  # Each goes as it is copied.
            offset, data = self._pending.pop()
            weights[offset : offset + data.size] = data
        return weights
