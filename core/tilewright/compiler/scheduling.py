"""From a fused group to a schedule: its template's, and the rules' for whatever that leaves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from tilewright import ops
from tilewright.compiler.steps import Argument, KernelSource, Use, argument_for
from tilewright.dispatch.knobs import Candidate, Config, Knobs, configure
from tilewright.dispatch.registry import Catalogue, Verdict
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Rule, Template, Workload
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.graph.fuse import Group
from tilewright.graph.graph import call_of, is_constant
from tilewright.ir import expr
from tilewright.ir.compute import MAX_DEPTH, compute
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.serial import Serial
from tilewright.ir.tensor import Call, Compute, Tensor, placeholder, stages
from tilewright.ir.tree import Block, LoopKind, LoopTree, StepBlock, blocks_in, loops_in
from tilewright.schedule import Schedule, ScheduleError
from tilewright.target import Target

_FREE = ("load", "const", "index", "select", "cast")
_FUNCTIONS = {"exp": 1, "log": 1, "tanh": 1, "erf": 1, "pow": 3}
_MOST_READS = 40
_MOST_INDEX_WEIGHT = 96


@dataclass
class Forced:
    """A user's choice of template (or rule) by name or full name, and of its knobs."""

    name: str | None
    config: Config = field(default_factory=dict)
    configure: Callable[[Template | Rule, Knobs], Config] | None = None
    """In place of `config`: it sets the knobs of every template and rule that is used."""


class Scheduler:
    def __init__(self, registry: Catalogue, target: Target, forced: Forced | None) -> None:
        self._registry, self._target = registry, target
        self._forced = forced or Forced(None)
        self._forced_used = False
        self._kernels: dict[Hashable, tuple[KernelSource, list[Tensor]]] = {}
        self._literals: dict[Hashable, list[expr.Expr | None]] = {}
        """Those of the first group of each structure."""
        self.verdicts: dict[Call, list[Verdict]] = {}
        """On the templates for each call that `choose` was asked about."""

    def workload(self, call: Call) -> Workload:
        return Workload(call, call.inputs, tuple(map(is_constant, call.inputs)), self._target)

    def choose(self, call: Call) -> tuple[Template, dict[str, str]] | None:
        """The template for a call, and the layouts that it wants."""
        work = self.workload(call)
        template, self.verdicts[call] = self._registry.choose_template(work, self._forced.name)
        return None if template is None else (template, dict(template.layouts(work)))

    def is_forced(self, template: Template | None) -> bool:
        """Whether the user's choice is of this template; or, for none, of a rule."""
        owners = self._registry.candidates(None, self._target) if template is None else [template]
        return any(self._forced.name in (owner.name, owner.full_name) for owner in owners)

    def substitute(self, name: str, template: Template, work: Workload) -> Template:
        """The template of this full name, if it can take over from one for which the layouts have been settled."""
        other: Template = template if name == template.full_name else self._registry.named(name, work.op, work)
        if other is not template and any(work.attrs.get(key) != want for key, want in other.layouts(work).items()):
            raise Error(f"{other} wants other layouts than {template} does")
        return other

    def kernel_for(
        self, group: Group, template: Template | None, tuned: Candidate | None = None
    ) -> tuple[KernelSource, list[Argument]]:
        """The group's kernel, shared with every group of the same structure, and what to pass as its inputs.

        `tuned` takes the place of the template; or, if there is none, of the first rule.
        """
        inputs = group.inputs
        direct = call_of(group.anchor).inputs if group.anchor else ()
        literals = {x: _literal(x) for x in inputs if is_constant(x) and volume(x.shape) == 1 and x not in direct}
        number = {tensor: n for n, tensor in enumerate((*inputs, *group.nodes))}
        structure = (
            template,
            tuned,
            *((x.shape, x.dtype, is_constant(x)) for x in inputs),
            *((c.function, _frozen([*c.attrs.items()]), *map(number.get, c.inputs)) for c in map(call_of, group.nodes)),
        )
        # A number that differs from layer to layer, as a quantised model's scales do, is passed and not written in.
        first = self._literals.setdefault(structure, [*map(literals.get, inputs)])
        literals = {
            x: literals[x] for x, old in zip(inputs, first, strict=True) if x in literals and literals[x] is old
        }
        key = structure, *map(literals.get, inputs)
        if key not in self._kernels:
            stand_ins = [_stand_in(x, literals.get(x)) for x in inputs]
            tree, uses = self._schedule(group, template, tuned, stand_ins, literals)
            read = {stand_in for stand_in, x in zip(stand_ins, inputs, strict=True) if x in group.operands}
            operands = (x for x in tree.inputs if x in read or any(read.intersection(s.inputs) for s in stages([x])))
            self._kernels[key] = KernelSource(tree, group.label, frozenset(operands), uses), stand_ins
        kernel, stand_ins = self._kernels[key]
        actual = {stand_in: x for stand_in, x in zip(stand_ins, inputs, strict=True) if x not in literals}
        return kernel, [argument_for(tensor, actual) for tensor in kernel.tree.inputs]

    def require_forced_was_used(self) -> None:
        if self._forced.name is not None and not self._forced_used:
            names = {name for op, key, name in self._registry.templates if key in self._target.keys}
            raise Decline(
                f"no template or rule named '{self._forced.name}' applies to this kernel; "
                f"those of target '{self._target}' are {', '.join(sorted(names)) or 'none'}"
            )

    def _schedule(
        self,
        group: Group,
        template: Template | None,
        tuned: Candidate | None,
        stand_ins: list[Tensor],
        literals: dict[Tensor, expr.Expr],
    ) -> tuple[LoopTree, list[Use]]:
        tensors = dict(zip(group.inputs, stand_ins, strict=True))
        own: list[Compute] = []
        for node in group.nodes:
            call = call_of(node)
            inputs = tuple(tensors[x] for x in call.inputs)
            if template is not None and node is group.anchor:
                work = Workload(call, inputs, tuple(map(is_constant, call.inputs)), self._target)
                template = template if tuned is None else self.substitute(tuned.name, template, work)
                config = self._configure(template, knobs := template.knobs(work), tuned)
                computed = template.compute(work, config)
                work = replace(work, computed=computed if isinstance(computed, Stages) else Stages(computed))
                tensors[node] = work.stages.result
                if (tensors[node].shape, tensors[node].dtype) != (node.shape, node.dtype):
                    raise Error(f"{template} computed {tensors[node]}, but the operator's result is {node}")
                own = stages([tensors[node]], inputs)[:-1]
            else:
                tensors[node] = call.apply(inputs)
        result = tensors[group.result]
        assert isinstance(result.source, Compute)
        if len(result.source.tensors) > 1 or (template is not None and result.source.reducer is not None):
            result = ops.copy(result)
        constants = [tensors[x] for x in group.inputs if is_constant(x) and x not in literals]
        s = Schedule(result, given=_known_ahead(result, constants))
        _inline_all(s, keep=own)
        plain = {block: s.loops(block) for block in s.blocks}
        uses = []
        if template is not None:
            uses.append(Use(template, knobs, config, is_tuned=tuned is not None))
            template.schedule(s, work, config)
        for block, loops in plain.items():
            if _is_untouched(s, block, loops):
                rule, verdicts = self._registry.choose_rule(s, block, self._target, self._forced.name)
                if (own_choice := None if uses else tuned) is not None:
                    rule = self._registry.named(own_choice.name, None, s, block, self._target)
                config = self._configure(rule, knobs := rule.knobs(s, block, self._target), own_choice)
                uses.append(Use(rule, knobs, config, block.name, verdicts, own_choice is not None))
                rule.schedule(s, block, self._target, config)
        return s.tree, uses

    def _configure(self, owner: Template | Rule, knobs: Knobs, tuned: Candidate | None) -> Config:
        if tuned is not None:
            return configure(str(owner), knobs, tuned.among(knobs))
        forced = self._forced
        is_forced = forced.name in (owner.name, owner.full_name)
        self._forced_used |= is_forced
        if forced.configure is not None:
            return configure(str(owner), knobs, forced.configure(owner, knobs))
        return configure(str(owner), knobs, forced.config if is_forced else {})


def _frozen(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, float):
        return value.hex()  # Its text tells 0.0 from -0.0.
    return value if isinstance(value, Hashable) else id(value)


def _literal(tensor: Tensor) -> expr.Expr:
    return expr.const(evaluate([tensor])[0].item(), tensor.dtype)


def _stand_in(tensor: Tensor, literal: expr.Expr | None) -> Tensor:
    if literal is None:
        return placeholder(tensor.shape, tensor.dtype, "weights" if is_constant(tensor) else "data")
    return compute(tensor.shape, lambda *_: literal, name="literal")


def _known_ahead(result: Tensor, constants: Sequence[Tensor]) -> set[Tensor]:
    """The constants, and the results of the stages that need nothing else. The last stage always runs."""
    known = set(constants)
    for stage in stages([result])[:-1]:
        if stage.inputs and all(x in known or is_constant(x) for x in stage.inputs) and stage.is_foldable:
            known.update(stage.tensors)
    return known


def _inline_all(s: Schedule, keep: Sequence[Compute]) -> None:
    """Inline every stage that has no arithmetic, or whose arithmetic would not be repeated."""
    for block in reversed(s.blocks[:-1]):
        if block.reducer is None and block.tensors[0].source not in keep and not _is_serial(block):
            is_free = all(node.op in _FREE or node.dtype == "bool" for node in expr.walk(block.values))
            depth = _depth(block) + max(map(_depth, s.tree.consumers(block)))
            if depth <= MAX_DEPTH and (is_free or _is_read_once(s, block)) and not _has_compounded(s, block):
                with contextlib.suppress(ScheduleError):  # It then stays a stage, which is just as right.
                    s.compute_inline(block)


def _is_serial(block: Block) -> bool:
    return isinstance(block, StepBlock) or isinstance(block.tensors[0].source, Serial)


def _depth(block: Block) -> int:
    """A function counts for what lowering expands it to."""
    functions = sum(_FUNCTIONS.get(node.op, 0) for node in expr.walk(block.values))
    return max(value.depth for value in block.values) + 20 * functions


def _is_read_once(s: Schedule, block: Block) -> bool:
    consumer, *others = s.tree.consumers(block)
    reads = {load.args[1:] for load in consumer.loads if load.args[0] in block.tensors}
    visits = typical(volume(axis.extent for axis in (*consumer.axes, *consumer.reduce_axes)))
    return not others and len(reads) == 1 and visits < 2 * typical(volume(block.tensors[0].shape))


def _has_compounded(s: Schedule, block: Block) -> bool:
    """Whether inlining has already made the reads of a block so many, or their indices so long, that it must stop.

    Each stage that is inlined may multiply both, so a chain of them would grow exponentially.
    """
    for consumer in s.tree.consumers(block):
        reads = [load.args[1:] for load in expr.loads(consumer.values) if load.args[0] in block.tensors]
        if len(reads) > _MOST_READS and len(expr.loads(block.values)) > 1:
            return True
        if any(sum(index.weight for index in indices) > _MOST_INDEX_WEIGHT for indices in reads):
            return True
    return False


def _is_untouched(s: Schedule, block: Block, loops: Sequence[object]) -> bool:
    if block not in s.blocks or block.placed or s.loops(block) != loops:
        return False
    if isinstance(block, StepBlock):  # Its first store stands for the whole nest.
        whole = [s.tree.body[s.tree.position(block)]]
        return block is blocks_in(whole)[0] and all(loop.kind is LoopKind.SERIAL for loop in loops_in(whole))
    return all(loop.kind is LoopKind.SERIAL and len(loop.body) == 1 for loop in s.loops(block))
