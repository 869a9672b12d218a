"""Applies a tuning log: the name by which it knows a kernel, and the candidate that it holds for each."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from tilewright.compiler import fingerprint, log
from tilewright.compiler.log import DeviceKey, Record
from tilewright.dispatch.knobs import Candidate
from tilewright.errors import Error
from tilewright.graph.fuse import Group
from tilewright.graph.graph import call_of, is_constant, stages_of
from tilewright.ir import expr
from tilewright.ir.index import Index
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ops.composite import Operation
from tilewright.runtime.options import Options
from tilewright.target import Target

_Built = TypeVar("_Built")


def kernel_key(group: Group) -> str:
    """A fused kernel's inputs and operators, with no name or value from its model. Logs hold these, so keep them."""
    names = {x: f"{'w' if is_constant(x) else 'x'}{n}" for n, x in enumerate(group.inputs)}
    parts = [f"{name}: {x.dtype}{_text(x.shape)}" for x, name in names.items()]
    for number, node in enumerate(group.nodes):
        call, names[node] = call_of(node), f"%{number}"
        arguments = [*map(names.__getitem__, call.inputs), *_attributes(_with_number(node))]
        if call.op == "compute":
            arguments.append(_outline(node))
        parts.append(f"{call.op}({', '.join(arguments)})")
    return "; ".join(parts)


def _with_number(node: Tensor) -> Mapping[str, object]:
    """A node's attributes; and which result it is, if its operator has several."""
    call = call_of(node)
    return {**call.attrs, "number": call.outputs.index(node)} if call.definition.gives_tuple else call.attrs


def _attributes(attrs: Mapping[str, object]) -> list[str]:
    return [f"{name}={_text(value)}" for name, value in sorted(attrs.items()) if value is not None]


def _text(value: object) -> str:
    """An open size is `~` and what it comes to if every `tw.dim` is 1000."""
    if isinstance(value, Index):
        return f"~{typical(value, 1000)}" if value.terms else str(value.const)
    if isinstance(value, tuple | list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, Operation):
        return f"{value.op}({', '.join([_text(value.result.shape), *_attributes(value.attrs)])})"
    return str(value) if isinstance(value, bool | int | float | str | enum.Enum | None) else type(value).__name__


def _outline(node: Tensor) -> str:
    """What tells one bare `tw.compute` from another."""
    (stage, *_) = stages_of(node)
    extents = _text([axis.extent for axis in (*stage.axes, *stage.reduce_axes)])
    return f"{extents}#{fingerprint.combine(sorted(part.op for part in expr.walk(stage.values)))[:8]}"


def standing(records: Iterable[Record]) -> dict[str, list[Candidate]]:
    """Each kernel's candidates whose latest verdict is to keep them, and that no trial found wrong, best first."""
    latest: dict[tuple[str, Candidate], Record] = {}
    for record in sorted(records, key=lambda record: (record.outcome == "wrong", record.time, record.outcome)):
        if record.outcome in (*log.VERDICTS, "wrong"):
            latest[record.kernel, record.candidate] = record
    found: dict[str, list[Candidate]] = {}
    for record in sorted((r for r in latest.values() if r.outcome == "kept"), key=lambda r: (r.ratio, r.candidate)):
        found.setdefault(record.kernel, []).append(record.candidate)
    return found


class Choices:
    """A candidate for each of some kernels. One that cannot be built is an error."""

    def __init__(self, chosen: Mapping[str, Candidate]) -> None:
        self.chosen = dict(chosen)

    @staticmethod
    def of(options: Options, target: Target) -> Choices | None:
        if options.records is None:
            return None
        records, warnings = log.parse(options.records)
        return _Logged(options.records.path, records, DeviceKey.of(options, target), options.is_export, warnings)

    def build(self, group: Group, build: Callable[[Candidate | None], _Built]) -> _Built:
        return build(self.chosen.get(kernel_key(group)))

    def withdraw(self, problem: Error) -> bool:
        """Go back to the defaults, since the model passes the device's limits. Returns whether that is a change."""
        return False

    def warnings(self) -> Sequence[str]:
        return ()


class _Logged(Choices):
    """Whatever in a log cannot be applied gets a warning, and the default."""

    def __init__(
        self, path: str, records: list[Record], device: DeviceKey, is_export: bool, warnings: list[str]
    ) -> None:
        self._path, self._records, self._device = path, records, device
        self._warnings, self._seen = dict.fromkeys(warnings), set[str]()
        # An export runs on a machine that cannot be asked for its name.
        alike = [r for r in records if r.outcome in log.VERDICTS and r.device._replace(name=device.name) == device]
        if is_export and alike and all(record.device != device for record in alike):
            self._device = max(alike, key=lambda record: record.time).device
            self._warn(f"the export takes the records of {self._device}")
        kept = standing(record for record in records if record.device == self._device)
        super().__init__({key: candidates[0] for key, candidates in kept.items()})

    def build(self, group: Group, build: Callable[[Candidate | None], _Built]) -> _Built:
        self._seen.add(key := kernel_key(group))
        if key in self.chosen:
            try:
                return build(self.chosen[key])
            except Error as problem:
                self._warn(f"a record is left out, and its kernel gets the default: {problem}")
                del self.chosen[key]
        return build(None)

    def withdraw(self, problem: Error) -> bool:
        if not self._seen & self.chosen.keys():
            return False
        self._warn(f"no record is applied, as the model does not fit the device with them: {problem}")
        self.chosen.clear()
        return True

    def warnings(self) -> Sequence[str]:
        relevant = [record for record in self._records if record.kernel in self._seen]
        own = [record for record in relevant if record.device == self._device]
        judged = {record.kernel for record in own if record.outcome in log.VERDICTS}
        others = [r for r in relevant if r.device != self._device and r.kernel not in judged]
        if foreign := {str(r.device) for r in others if r.outcome == "kept" or not own}:
            self._warn(f"records of {' and of '.join(sorted(foreign))} are not applied, as this is {self._device}")
        elif own and not judged:
            self._warn("its tuning was stopped before any winner was checked; run the same command again to finish it")
        elif not own and (self._records or not self._warnings):
            self._warn("it has no record for any kernel of this model; tune the model with the same shapes and options")
        return list(self._warnings)

    def _warn(self, text: str) -> None:
        self._warnings[f"{self._path}: {text}"] = None
