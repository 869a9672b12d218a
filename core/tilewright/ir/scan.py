"""The scan: a loop that carries tensors from step to step, and whose body is made of ordinary computes.

    total = start
    for step in range(steps):
        next = compute(shape, lambda i: total[i] + x[step, i])
        rows[step] = next
        total = next

A scan is defined on whole tensors, like any compute. Its schedule decides which tiles of them are carried.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.ir.compute import StepVar, compute, require_shape, require_sizes
from tilewright.ir.expr import TRUE, Expr
from tilewright.ir.index import Dim, Index, Size
from tilewright.ir.operator import Operator
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.serial import Serial
from tilewright.ir.tensor import Call, Check, Compute, Definition, Tensor, as_shape, stages

_MAX_FOLDED_STAGES = 1 << 12


@dataclass(eq=False, kw_only=True)
class Scan(Compute):
    """Each of `carried` starts as the matching tensor of `starts`, and after each step becomes that of `nexts`.

    The results are the last values of `carried`, and then the values of each of `rows` at all the steps, stacked along
    a new first axis. A scan has no `axes` or `values` of its own.
    """

    step: StepVar
    carried: tuple[Tensor, ...]
    starts: tuple[Tensor, ...]
    body: tuple[Compute, ...]
    """The computes that depend on the step or on a carried tensor, producers first."""
    nexts: tuple[Tensor, ...]
    rows: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        own = {*self.carried, *(tensor for stage in self.body for tensor in stage.tensors)}
        read = (*self.starts, *(tensor for stage in self.body for tensor in stage.inputs), *self.nexts, *self.rows)
        self.inputs = tuple(dict.fromkeys(tensor for tensor in read if tensor not in own))

    def _parts(self) -> list[Expr | Index]:
        return [*super()._parts(), self.step.extent, *(part for stage in self.body for part in stage._parts())]

    @property
    def dims(self) -> set[Dim]:
        sizes = (size for tensor in (*self.carried, *self.rows) for size in tensor.shape if isinstance(size, Index))
        return super().dims | {used for size in sizes for used in size.uses if isinstance(used, Dim)}

    @property
    def is_foldable(self) -> bool:
        """Whether NumPy may evaluate it while compiling. Each compute costs some calls at each step."""
        return not self.dims and self.step.extent.const * len(self.body) <= _MAX_FOLDED_STAGES

    def reading(self, inputs: Sequence[Tensor]) -> Compute:
        """The copy has a step, carried tensors and a body of its own too."""
        step = StepVar(self.step.name, self.step.extent)
        to_own_step = Rewriter({self.step: step.index})
        twins = dict(zip(self.inputs, inputs, strict=True))

        def new_twins(tensors: Sequence[Tensor], source: Compute | None) -> tuple[Tensor, ...]:
            twins.update({x: Tensor(x.name, x.shape, x.dtype, source) for x in tensors})
            return _each(tensors, twins)

        carried = new_twins(self.carried, None)
        body = []
        for stage in self.body:
            twin = stage.reading(_each(stage.inputs, twins))
            twin = replace(twin, values=tuple(map(to_own_step.expr, twin.values)))
            twin.tensors = new_twins(stage.tensors, twin)
            body.append(twin)
        return replace(
            self,
            step=step,
            carried=carried,
            starts=_each(self.starts, twins),
            body=tuple(body),
            nexts=_each(self.nexts, twins),
            rows=_each(self.rows, twins),
        )

    def named(self, name: str) -> tuple[Tensor, ...]:
        types = [(x.shape, x.dtype) for x in self.carried] + [
            ((self.step.extent, *x.shape), x.dtype) for x in self.rows
        ]
        names = [name] if len(types) == 1 else [f"{name}.{n}" for n in range(len(types))]
        self.tensors = tuple(Tensor(own, shape, dtype, self) for own, (shape, dtype) in zip(names, types, strict=True))
        return self.tensors


def _each(tensors: Sequence[Tensor], twins: Mapping[Tensor, Tensor]) -> tuple[Tensor, ...]:
    return tuple(twins[tensor] for tensor in tensors)


def scan(
    steps: Size,
    starts: Sequence[Tensor],
    body: Callable[..., Tensor | Sequence[Tensor]],
    *,
    name: str = "scan",
    checks: Sequence[Check] = (),
) -> tuple[Tensor, ...]:
    """Carry some tensors through a number of steps, and return their last values.

    `body(step, *carried)` makes the next value of each carried tensor, by any computes and operators, which may use the
    index `step`. It may return more tensors after those. Each such tensor gives one more result, in which its values
    at all the steps are stacked along a new first axis.
    """
    if not isinstance(starts, list | tuple) or not starts or not all(isinstance(x, Tensor) for x in starts):
        raise Error(f"scan '{name}' must start from a list of one or more tensors, got {starts!r}")
    step = StepVar("step", as_shape([steps], f"the steps of scan '{name}'")[0])
    carried = tuple(Tensor(f"{name}.carried.{n}", x.shape, x.dtype) for n, x in enumerate(starts))
    made = body(step.index, *carried)
    results = list(made) if isinstance(made, Sequence) else [made]
    if len(results) < len(carried) or not all(isinstance(x, Tensor) for x in results):
        raise Error(f"the body of scan '{name}' must return a tensor for each of the {len(carried)} that it carries")

    pending = [*checks, *require_sizes([steps], name)]
    nexts = []
    for number, (old, new) in enumerate(zip(carried, results, strict=False)):
        what = f"the next value of carried tensor {number} of scan '{name}'"
        if new.dtype is not old.dtype:
            raise Error(f"{what} must be {old.dtype}, not {new.dtype}; convert it with .astype")
        pending += require_shape(new.shape, old.shape, what)
        # The carried tensors are overwritten one after another, so one that moves to another's place is copied first.
        nexts.append(_copy(new) if new in carried and new is not old else new)
    rows = tuple(results[len(carried) :])
    own = _dependent_stages([*nexts, *rows], step, carried, name)
    pending += [replace(check, condition=check.condition | (step.extent < 1)) for x in own for check in x.checks]
    stage = Scan(
        axes=(),
        values=(),
        checks=tuple(check for check in pending if check.condition is not TRUE),
        step=step,
        carried=carried,
        starts=tuple(starts),
        body=own,
        nexts=tuple(nexts),
        rows=rows,
    )
    tensors = stage.named(name)
    _join_in_one_call(stage, name)
    return tensors


def _join_in_one_call(stage: Scan, name: str) -> None:
    """Make the results those of one node of a graph, which would otherwise run the scan for each of them."""
    again = functools.partial(_on_other_inputs, stage, name)
    slots = (("inputs", range(len(stage.inputs))),)
    definition = Definition(Operator("compute", again), {}, slots, stage.inputs, again(stage.inputs), again, True)
    call = Call(definition, stage.inputs, outputs=stage.tensors)
    for tensor in stage.tensors:
        tensor.call = call


def _on_other_inputs(stage: Scan, name: str, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return stage.reading(inputs).named(name)


def require_no_step(stage: Compute) -> None:
    """Refuse a compute that was made in the body of a scan, from its step, and is then used outside it."""
    if any(isinstance(used, StepVar) for value in stage.values for used in value.uses):
        raise Error(f"'{stage.tensors[0].name}' uses the step of a scan, outside it; return it from the scan's body")


def _copy(tensor: Tensor) -> Tensor:
    return compute(tensor.shape, lambda *at: tensor[at], name=f"{tensor.name}.old")


def _dependent_stages(
    results: Sequence[Tensor], step: StepVar, carried: Sequence[Tensor], name: str
) -> tuple[Compute, ...]:
    """The computes that must run at each step. The others run once, before the scan."""
    changing = set(carried)
    found = []
    for stage in stages(results):
        if changing.isdisjoint(stage.inputs) and not any(step in part.uses for part in stage._parts()):
            continue
        if isinstance(stage, Scan | Serial):
            raise Error(
                f"the body of scan '{name}' can hold only computes, and '{stage.tensors[0].name}' is a scan or a "
                f"serial block; write the whole loop with tw.Steps"
            )
        if any(step in check.condition.uses for check in stage.checks):
            raise Error(f"a requirement in scan '{name}' depends on the step, and may compare only sizes")
        changing.update(stage.tensors)
        found.append(stage)
    return tuple(found)
