"""Opens the Plan of an export of format version 1, which release 0.1.0 wrote.

Its sizes are trees. A size is a number or `[constant, [atom, coefficient], ...]`, and an atom is the name of an open
size, `["mul", atom, ...]` or `[op, size, size]`.

A model with branches or loops has `parts`, each with a Plan and code of its own, and a `main` block that passes tensors
between them by name. A part gets the sizes that its inputs do not show from extra inputs of shape `[size, 0]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from tilewright.ir import expr, index
from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr
from tilewright.ir.index import ZERO, Atom, Dim, Index, as_index, as_size
from tilewright.ir.kernel import Texture
from tilewright.ir.tensor import Array, Check
from tilewright.runtime import planning
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.model import Executable, Outputs
from tilewright.runtime.on_parts import LoadedPart, PartsExecutable
from tilewright.runtime.plan import (
    ARENA,
    WEIGHTS,
    Append,
    Launch,
    LaunchGrid,
    Phase,
    Place,
    Plan,
    PlanStatement,
    ReadSize,
    RunPart,
    Signature,
    Statements,
    TensorInfo,
    input_buffer,
    output_buffer,
)
from tilewright.runtime.sizes import Sizes

_SIZE_INPUT = "size "
"""Starts the name of each extra input of a part."""
_OldPart = tuple[Signature, Plan | None]
"""A part's signature as the main Plan sees it, and its own Plan. One with no Plan gives a loop's iteration number."""


def upgraded(data: dict[str, Any]) -> tuple[Plan, list[_OldPart]]:
    """Return the Plan, and the parts that it runs if it has branches or loops."""
    if "main" not in data:
        return _plain_plan(data), []
    flow = _FlowReader(data)
    return Plan(_signature(data), flow.main()), flow.parts


def load_parts(artifact: Artifact, parts: Sequence[_OldPart], device: str | None) -> Executable:
    """Load each part as a model of its own. The names of its code start with its number and a dot."""
    loaded = []
    first_device = None
    for number, (signature, plan) in enumerate(parts):
        executable: Executable = _IterationNumber()
        if plan is not None:
            pieces = ((*name.partition("."), code) for name, code in artifact.code.items())
            own = {name: code for owner, _, name, code in pieces if owner == str(number)}
            inner = replace(artifact, plan=plan, code=own).load(device)
            first_device = first_device or inner.device
            executable = _WithSizeInputs(plan.signature, inner)
        loaded.append(LoadedPart(signature, executable))
    return PartsExecutable(artifact.plan, loaded, None if first_device is None else first_device.name)


class _IterationNumber(Executable):
    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        (outputs(sizes)[0][...],) = sizes.values.values()


class _WithSizeInputs(Executable):
    def __init__(self, signature: Signature, inner: Executable) -> None:
        self._signature = signature
        self._inner = inner

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        extra = [np.empty((sizes[info.shape[0]], 0), bool) for info in self._signature.inputs[len(inputs) :]]
        self._inner.run([*inputs, *extra], sizes, outputs)


def _size(data: Any) -> Index:
    if isinstance(data, int):
        return as_index(data)
    return index.linear([(_atom(atom), coefficient) for atom, coefficient in data[1:]], data[0])


def _atom(data: Any) -> Atom:
    if isinstance(data, str):
        return _dim(data)
    if data[0] == "mul":
        return index.product(map(_atom, data[1:]))
    return cast(Atom, index.plain_binary(data[0], _size(data[1]), _size(data[2])).atom)


def _dim(name: str) -> Dim:
    return cast(Dim, index.dim(name).atom)


def _condition(data: Any) -> Expr:
    if data[0] == "below_zero":
        return expr.below_zero(_size(data[1]))
    return expr.make(data[0], DType.BOOL, *map(_condition, data[1:]))


def _signature(data: dict[str, Any]) -> Signature:
    def infos(items: list[Any]) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(n, DType(dtype), tuple(as_size(_size(x)) for x in shape)) for n, dtype, shape in items)

    checks = tuple(Check(_condition(condition), message) for condition, message in data["checks"])
    counted = tuple((_dim(name), message) for name, message in data["counted"])
    return Signature(infos(data["inputs"]), infos(data["outputs"]), checks, counted)


def _plain_plan(data: dict[str, Any]) -> Plan:
    signature = _signature(data)
    outputs = [output_buffer(position) for position in range(len(signature.outputs))]
    callers = [*map(input_buffer, range(len(signature.inputs))), *outputs]
    dims = signature.dims

    def place(space: str, position: Any, size: Any, texture: Any) -> Place:
        texture = texture and (Texture(*texture[0]), DType(texture[1]))
        if space == "caller":
            return Place(callers[position], ZERO, _size(size), texture)
        if space == "sizes":  # The position is a byte offset in the array of all the sizes.
            return Place(planning.count_buffer(dims[position // 8]), ZERO, _size(size), texture)
        return Place({"weights": WEIGHTS, "arena": ARENA}[space], _size(position), _size(size), texture)

    def grid(blocks: list[Any], threads: list[int], reach: Any) -> LaunchGrid:
        return LaunchGrid(tuple(map(_size, blocks)), tuple(threads), None if reach is None else _size(reach))

    def launch(step: dict[str, Any]) -> Launch:
        return Launch(
            step["kernel"],
            tuple(place(*argument) for argument in step["arguments"]),
            tuple(map(_size, step["dims"])),
            _size(step["workspace"]),
            tuple(step["sites"]),
            step["label"],
            step["grid"] and grid(*step["grid"]),
        )

    phases = [
        Phase(tuple(map(launch, phase["steps"])), _size(phase["arena_bytes"]), _size(phase["worker_bytes"]))
        for phase in data["phases"]
    ]
    return Plan(signature, planning.plain_graph(signature, phases, outputs))


def _untagged(data: Any) -> Any:
    """Convert the values in a `main` block. Each but a number, a string or a list is `{kind: contents}`."""
    if isinstance(data, list):
        return tuple(map(_untagged, data))
    if not isinstance(data, dict):
        return data
    ((kind, contents),) = data.items()
    if kind in ("size", "dtype"):
        return _size(contents) if kind == "size" else DType(contents)
    fields = {name: _untagged(value) for name, value in contents.items()}
    return TensorInfo(**fields) if kind == "tensor" else {"kind": kind, **fields}


class _FlowReader:
    """Turns a `main` block into statements. Each named tensor becomes a buffer, and handing one on becomes a copy."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._main = _untagged(data["main"])
        self._tensors: dict[str, TensorInfo] = {}
        self.parts: list[_OldPart] = []
        for plan in map(_plain_plan, data["parts"]):
            own = plan.signature
            inputs = tuple(info for info in own.inputs if not info.name.startswith(_SIZE_INPUT))
            self.parts.append((replace(own, inputs=inputs, inherited=tuple(own.initial_dims)), plan))
            self._declare(own.outputs)

    def main(self) -> Statements:
        inputs = self._main["inputs"]
        self._declare(inputs)
        start = [Append(info.name, ZERO, input_buffer(n), info.bytes) for n, info in enumerate(inputs)]
        outputs = [output_buffer(position) for position in range(len(self._main["outputs"]))]
        return *start, *self._block(self._main, outputs)

    def _declare(self, infos: Sequence[TensorInfo]) -> None:
        self._tensors.update({info.name: info for info in infos})

    def _copy(self, destination: str, source: str) -> Append:
        return Append(destination, ZERO, source, self._tensors[source].bytes)

    def _block(self, block: dict[str, Any], destinations: Sequence[str]) -> Statements:
        statements: list[PlanStatement] = []
        for step in block["steps"]:
            if isinstance(step, int):
                statements.append(RunPart(step))
            else:
                statements += self._branch(step) if step["kind"] == "if" else self._loop(step)
        return *statements, *map(self._copy, destinations, block["outputs"])

    def _branch(self, step: dict[str, Any]) -> Statements:
        def arm(block: dict[str, Any]) -> planning.Arm:
            statements = self._block(block, [info.name for info in step["outputs"]])
            return planning.Arm(statements, [self._tensors[name].shape for name in block["outputs"]])

        self._declare(step["outputs"])
        condition = ReadSize(_dim(f"value of {step['condition']}"), step["condition"], DType.BOOL)
        return planning.branch(step["label"], condition, step["outputs"], arm(step["then"]), arm(step["otherwise"]))

    def _loop(self, step: dict[str, Any]) -> Statements:
        number, *carried = step["body"]["inputs"]
        iteration = step["turn"].atom
        self._declare([number, *carried, *step["stacks"]])
        self.parts.append((Signature((), (number,), inherited=(iteration,)), None))
        give_number = RunPart(len(self.parts) - 1)
        names = [f"result {n} of {iteration.name}" for n in range(len(step["body"]["outputs"]))]
        body = self._block(step["body"], names)
        results = [
            replace(self._tensors[old], name=new) for old, new in zip(step["body"]["outputs"], names, strict=True)
        ]
        again = results.pop(0).name if step["may_stop"] else None
        initial_shapes = [self._tensors[name].shape for name in step["initial"]]
        spec = planning.LoopSpec(
            label=step["label"],
            iteration=iteration,
            count=step["count"] and ReadSize(_dim(f"count of {iteration.name}"), step["count"], DType.INT64),
            going=_dim(f"condition of {iteration.name}"),
            condition=step["condition"],
            again=again,
            is_strict=step["is_strict"],
            body=(give_number, *body),
            carried=[*map(planning.Carried, carried, initial_shapes, results)],
            stacked=[*map(planning.Stacked, step["stacks"], results[len(carried) :])],
        )
        return *map(self._copy, (info.name for info in carried), step["initial"]), *planning.loop(spec)
