"""Builds a fused group's kernel: its template's schedule, and the rules' for whatever that leaves."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright import ops
from tilewright.compiler.choosing import Forced, TemplateChooser
from tilewright.compiler.inlining import inline_cheap_stages
from tilewright.compiler.kernel_identity import Identifier, KernelIdentity
from tilewright.compiler.renaming import SizeRenamer, anonymous
from tilewright.compiler.steps import Argument, KernelSource, Use, argument_for
from tilewright.dispatch.knobs import Candidate, Config
from tilewright.dispatch.registry import Catalogue
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Rule, Template, Workload
from tilewright.errors import Error
from tilewright.evaluate import evaluate
from tilewright.graph.fuse import Group
from tilewright.graph.graph import call_of, is_constant, operation_of
from tilewright.ir import expr
from tilewright.ir.compute import compute
from tilewright.ir.index import Dim, as_index, volume
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.scan import Scan
from tilewright.ir.tensor import Compute, Tensor, placeholder, stages
from tilewright.ir.tree import Block, LoopKind, StepBlock, blocks_in, loops_in, nest_of
from tilewright.schedule import Schedule
from tilewright.target import Target

__all__ = ["Forced", "Scheduler"]


@dataclass(frozen=True)
class _Anchor:
    """The part of a kernel that a template has computed."""

    template: Template
    work: Workload
    use: Use

    @property
    def own_stages(self) -> list[Compute]:
        """The stages before the template's result, which are left for it to schedule."""
        return stages([self.work.stages.result], self.work.inputs)[:-1]

    @property
    def has_default_config(self) -> bool:
        return all(self.use.config[name] == knob.default for name, knob in self.use.knobs.items())


class _Built(NamedTuple):
    """A kernel, as it serves the groups of one structure."""

    kernel: KernelSource
    placeholders: list[Tensor]
    """One for each of a group's inputs."""
    inputs: list[Tensor]
    """For each of the kernel's inputs, a placeholder or a constant that is made from placeholders."""


class Scheduler(TemplateChooser):
    """Builds the kernels of one compile. Groups share a kernel if their structure or their computes are the same."""

    def __init__(self, registry: Catalogue, target: Target, forced: Forced | None) -> None:
        super().__init__(registry, target, forced)
        self._kernels: dict[Hashable, _Built] = {}
        self._identifier = Identifier()
        self._by_digest: dict[str, KernelSource] = {}
        self._is_steered = forced is not None
        self._by_anonymous_key: dict[Hashable, tuple[Hashable, tuple[Dim, ...]]] = {}
        """For each key without the names of its sizes: the first key of that kind, and its sizes."""
        self._literals: dict[Hashable, list[expr.Expr | None]] = {}
        """For each structure, the value of each input of its first group that is a single number."""

    def kernel_for(
        self, group: Group, template: Template | None, tuned: Candidate | None = None
    ) -> tuple[KernelSource, list[Argument]]:
        """The group's kernel, shared with every group of the same structure, and what to pass as its inputs.

        `tuned` takes the place of the template; or, if there is none, of the first rule.
        """
        if template is not None and tuned is not None and group.anchor is not None:
            # A template may accept by the values of the weights, so it is asked about each group that shares a kernel.
            self.substitute(tuned.name, template, self.workload(call_of(group.anchor)))
        inputs = group.inputs
        direct = call_of(group.anchor).inputs if group.anchor else ()
        literals = {x: _literal(x) for x in inputs if is_constant(x) and volume(x.shape) == 1 and x not in direct}
        number = {tensor: n for n, tensor in enumerate((*inputs, *group.nodes))}
        structure = (
            template,
            tuned,
            group.overwrites is not None,
            len(group.results),
            *((x.shape, x.dtype, is_constant(x)) for x in inputs),
            *((operation_of(node), *map(number.get, call_of(node).inputs)) for node in group.nodes),
        )
        # A number that differs from layer to layer, as a quantised model's scales do, is passed and not written in.
        first = self._literals.setdefault(structure, [*map(literals.get, inputs)])
        literals = {
            x: literals[x] for x, old in zip(inputs, first, strict=True) if x in literals and literals[x] is old
        }
        key = structure, *map(literals.get, inputs)
        if key not in self._kernels and not self._reuse_with_other_sizes(key, group.label):
            self._kernels[key] = self._build(group, template, tuned, literals)
        kernel, placeholders, kernel_inputs = self._kernels[key]
        actual = {own: x for own, x in zip(placeholders, inputs, strict=True) if x not in literals}
        return kernel, [argument_for(tensor, actual) for tensor in kernel_inputs]

    def _reuse_with_other_sizes(self, key: Hashable, label: str) -> bool:
        """Give a key the kernel of an earlier one that differs only in its sizes' names. Say if there is one."""
        if (found := anonymous(key)) is None:
            return False
        anonymous_key, sizes = found
        first_key, first_sizes = self._by_anonymous_key.setdefault(anonymous_key, (key, sizes))
        if first_key not in self._kernels:
            return False
        first = self._kernels[first_key]
        renamer = SizeRenamer(dict(zip(first_sizes, sizes, strict=True)))
        self._kernels[key] = first._replace(kernel=replace(first.kernel, label=label, renames=(first.kernel, renamer)))
        return True

    def _build(
        self, group: Group, template: Template | None, tuned: Candidate | None, literals: dict[Tensor, expr.Expr]
    ) -> _Built:
        """Compute the group on placeholders. Scheduling is put off, since the kernel may be one that exists already."""
        placeholders = [_placeholder_for(x, literals.get(x)) for x in group.inputs]
        pairs = list(zip(placeholders, group.inputs, strict=True))
        constants = [own for own, x in pairs if is_constant(x) and x not in literals]
        results, anchor = self._compute(group, placeholders, template, tuned, {})
        s = Schedule(results, given=_known_ahead(results, constants, anchor), in_place=group.overwrites is not None)
        inputs = s.tree.inputs
        read = {own for own, x in pairs if x in group.operands}
        is_operand = [x in read or any(read.intersection(stage.inputs) for stage in stages([x])) for x in inputs]
        identity = self._identifier.identify(
            results, inputs, is_operand, constants, group.overwrites is not None, tuned, _choices(anchor)
        )
        if identity is not None and identity.digest in self._by_digest:
            return _Built(_with_sizes(self._by_digest[identity.digest], identity, group.label), placeholders, inputs)

        @functools.cache
        def schedule() -> list[Use]:
            return self._schedule(s, group, anchor, template, tuned, placeholders, constants)

        if tuned is not None or self._is_steered:  # The caller must know now whether its choice applies.
            schedule()
        operands = frozenset(x for x, chosen in zip(inputs, is_operand, strict=True) if chosen)
        kernel = KernelSource(s.tree, group.label, operands, schedule, identity)
        if identity is not None:
            self._by_digest[identity.digest] = kernel
        return _Built(kernel, placeholders, inputs)

    def _schedule(
        self,
        s: Schedule,
        group: Group,
        anchor: _Anchor | None,
        template: Template | None,
        tuned: Candidate | None,
        placeholders: list[Tensor],
        constants: list[Tensor],
    ) -> list[Use]:
        """Schedule the group's computes, and again for each of its template's variants."""
        if anchor is None:
            return self._apply(s, None, {}, tuned)
        uses = [anchor.use, *self._apply(s, anchor, anchor.use.config, None)]
        # A config that was tuned or forced was chosen for every size.
        for variant in anchor.template.variants(anchor.work, anchor.use.config) if anchor.has_default_config else ():
            if unknown := variant.config.keys() - anchor.use.knobs.keys():
                raise Error(f"a variant of {anchor.template} sets '{min(unknown)}', which is not one of its knobs")
            own_results = s.tree.outputs
            own_anchor: _Anchor | None = anchor
            if variant.recomputes:
                own_results, own_anchor = self._compute(group, placeholders, template, tuned, variant.config)
            other = Schedule(own_results, given=_known_ahead(own_results, constants, own_anchor))
            if set(other.tree.inputs) != set(s.tree.inputs):
                raise Error(f"a variant of {anchor.template} reads other inputs, or packs weights of its own")
            other.tree.inputs = s.tree.inputs
            self._apply(other, own_anchor, {**anchor.use.config, **variant.config}, None)
            s.tree.variants.append((as_index(variant.size) - variant.at_most - 1, other.tree))
        return uses

    def _compute(
        self,
        group: Group,
        placeholders: list[Tensor],
        template: Template | None,
        tuned: Candidate | None,
        changes: Config,
    ) -> tuple[list[Tensor], _Anchor | None]:
        """The group's results on placeholders. `changes` are a variant's values for some of the template's knobs."""
        tensors = dict(zip(group.inputs, placeholders, strict=True))
        anchor = None
        for node in group.nodes:
            call = call_of(node)
            inputs = tuple(tensors[x] for x in call.inputs)
            if template is not None and node is group.anchor:
                work = replace(self.workload(call), inputs=inputs)
                anchor = self._compute_anchor(node, self.use_template(template, work, tuned), work, changes)
                tensors[node] = anchor.work.stages.result
            elif node not in tensors:
                tensors = dict(zip(call.outputs, call.definition.applied(inputs), strict=True)) | tensors
        return [_storable(tensors[node], is_templated=anchor is not None) for node in group.results], anchor

    def _compute_anchor(self, node: Tensor, use: Use, work: Workload, changes: Config) -> _Anchor:
        assert isinstance(use.owner, Template)
        computed = use.owner.compute(work, {**use.config, **changes} if changes else use.config)
        work = replace(work, computed=computed if isinstance(computed, Stages) else Stages(computed))
        result = work.stages.result
        if (result.shape, result.dtype) != (node.shape, node.dtype):
            raise Error(f"{use.owner} computed {result}, but the operator's result is {node}")
        return _Anchor(use.owner, work, use)

    def _apply(self, s: Schedule, anchor: _Anchor | None, config: Config, tuned: Candidate | None) -> list[Use]:
        """Apply the template with this config, and then rules to the blocks that it left. `tuned` is the first rule."""
        inline_cheap_stages(s, anchor.own_stages if anchor else (), anchor.work.stages.result if anchor else None)
        plain = {block: s.loops(block) for block in s.blocks}
        if anchor is not None:
            anchor.template.schedule(s, anchor.work, config)
        uses: list[Use] = []
        for block, loops in plain.items():
            if _is_untouched(s, block, loops):
                use = self.use_rule(s, block, None if uses else tuned)
                assert isinstance(use.owner, Rule)
                use.owner.schedule(s, block, self._target, use.config)
                uses.append(use)
        return uses


def _choices(anchor: _Anchor | None) -> object:
    """Return all that a template's schedule is given besides the computes."""
    if anchor is None:
        return None
    template, work = anchor.template, anchor.work
    code = type(template).__module__, type(template).__qualname__, template.full_name
    return code, anchor.use.config, work.call.definition, work.inputs, work.constant, work.stages.result


def _with_sizes(kernel: KernelSource, identity: KernelIdentity, label: str) -> KernelSource:
    """Return a kernel that runs the code of one with the same digest, on its own symbolic sizes."""
    assert kernel.identity is not None
    pairs = zip(kernel.identity.sizes, identity.sizes, strict=True)
    names = {old: new for old, new in pairs if old is not new}
    return replace(kernel, label=label, renames=(kernel, SizeRenamer(names) if names else Rewriter()))


def _storable(result: Tensor, *, is_templated: bool) -> Tensor:
    """A result is a block with one tensor. A template's reduction gets one after it, for the epilogue."""
    stage = result.source
    assert isinstance(stage, Compute)
    has_several = len(stage.tensors) > 1 and not isinstance(stage, Scan)
    return ops.copy(result) if has_several or (is_templated and stage.reducer is not None) else result


def _literal(tensor: Tensor) -> expr.Expr:
    return expr.const(evaluate([tensor])[0].item(), tensor.dtype)


def _placeholder_for(tensor: Tensor, literal: expr.Expr | None) -> Tensor:
    if literal is None:
        return placeholder(tensor.shape, tensor.dtype, "weights" if is_constant(tensor) else "data")
    return compute(tensor.shape, lambda *_: literal, name="literal")


def _known_ahead(results: Sequence[Tensor], constants: Sequence[Tensor], anchor: _Anchor | None) -> set[Tensor]:
    """The constants, and the stages that need nothing else. The kernel's own results are never among them."""
    known = set(constants)
    unpacking = () if anchor is None or anchor.template.packs_weights else anchor.own_stages
    for stage in stages(results):
        is_result = any(x in results for x in stage.tensors)
        if (
            not is_result
            and stage not in unpacking
            and stage.inputs
            and all(x in known or is_constant(x) for x in stage.inputs)
            and stage.is_foldable
        ):
            known.update(stage.tensors)
    return known


def _is_untouched(s: Schedule, block: Block, loops: Sequence[object]) -> bool:
    if block not in s.blocks or block.placed or s.loops(block) != loops:
        return False
    if isinstance(block, StepBlock):  # Its first store stands for the whole nest.
        whole = [s.tree.body[s.tree.position(block)]]
        return block is blocks_in(whole)[0] and all(loop.kind is LoopKind.SERIAL for loop in loops_in(whole))
    if nest_of(block).parent is not None:  # The rule for a scan has had it, or else a template has taken the scan.
        return False
    return all(loop.kind is LoopKind.SERIAL and len(loop.body) == 1 for loop in s.loops(block))
