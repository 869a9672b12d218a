"""Chooses the template for each operator and the rule for each loop nest, and sets their knobs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.compiler.steps import Use
from tilewright.dispatch.knobs import Candidate, Config, Knobs, configure
from tilewright.dispatch.registry import Catalogue, Verdict
from tilewright.dispatch.template import Decline, Rule, Template, Workload
from tilewright.errors import Error
from tilewright.graph.graph import is_constant
from tilewright.ir.tensor import Call
from tilewright.ir.tree import Block
from tilewright.schedule import Schedule
from tilewright.target import Target


@dataclass
class Forced:
    """A user's choice of template (or rule) by name or full name, and of its knobs."""

    name: str | None
    config: Config = field(default_factory=dict)
    configure: Callable[[Template | Rule, Knobs], Config] | None = None
    """In place of `config`: it sets the knobs of every template and rule that is used."""


class TemplateChooser:
    """Makes the choices for one compile: by estimate, unless a user has forced one or a tuning log holds one."""

    def __init__(self, registry: Catalogue, target: Target, forced: Forced | None) -> None:
        self._registry = registry
        self._target = target
        self._forced = forced or Forced(None)
        self._forced_used = False
        self.verdicts: dict[Call, list[Verdict]] = {}
        """What became of each template, for each call that `choose` was asked about."""

    def workload(self, call: Call) -> Workload:
        """A call as a template sees it."""
        return Workload(call, call.inputs, tuple(map(is_constant, call.inputs)), self._target)

    def choose(self, call: Call) -> tuple[Template, dict[str, str]] | None:
        """The template for a call, and the layouts that it wants."""
        work = self.workload(call)
        template, self.verdicts[call] = self._registry.choose_template(work, self._forced.name)
        return None if template is None else (template, dict(template.layouts(work)))

    def is_forced(self, template: Template | None) -> bool:
        """Whether the user's choice is of this template; or, for none, of a rule."""
        owners = self._registry.candidates(None, self._target) if template is None else [template]
        return any(map(self._is_named_by_user, owners))

    def substitute(self, name: str, template: Template, work: Workload) -> Template:
        """The template of this full name, if it can take over from one for which the layouts have been settled."""
        other: Template = template if name == template.full_name else self._registry.named(name, work.op, work)
        if other is not template and any(work.attrs.get(key) != want for key, want in other.layouts(work).items()):
            raise Error(f"{other} wants other layouts than {template} does")
        return other

    def use_template(self, template: Template, work: Workload, tuned: Candidate | None) -> Use:
        """Set the knobs of the chosen template, or of the tuned one that takes its place."""
        if tuned is not None:
            template = self.substitute(tuned.name, template, work)
            tuned = Candidate.of(tuned.name, template.upgrade(work, tuned.config))
        knobs = template.knobs(work)
        config = self._configure(template, knobs, tuned, lambda given: template.upgrade(work, given))
        return Use(template, knobs, config, is_tuned=tuned is not None)

    def use_rule(self, s: Schedule, block: Block, tuned: Candidate | None) -> Use:
        """Choose the rule for a block that no template has scheduled, and set its knobs."""
        rule, verdicts = self._registry.choose_rule(s, block, self._target, self._forced.name)
        if tuned is not None:
            rule = self._registry.named(tuned.name, None, s, block, self._target)
        knobs = rule.knobs(s, block, self._target)
        return Use(rule, knobs, self._configure(rule, knobs, tuned), block.name, verdicts, tuned is not None)

    def require_forced_was_used(self) -> None:
        """Refuse a user's choice that applied to no kernel."""
        if self._forced.name is not None and not self._forced_used:
            names = {name for op, key, name in self._registry.templates if key in self._target.keys}
            raise Decline(
                f"no template or rule named '{self._forced.name}' applies to this kernel; "
                f"those of target '{self._target}' are {', '.join(sorted(names)) or 'none'}"
                f"{self._registry.left_out()}"
            )

    def _is_named_by_user(self, owner: Template | Rule) -> bool:
        return self._registry.is_called(owner, self._forced.name, self._target)

    def _configure(
        self,
        owner: Template | Rule,
        knobs: Knobs,
        tuned: Candidate | None,
        upgrade: Callable[[Config], Config] = lambda config: config,
    ) -> Config:
        if tuned is not None:
            return configure(str(owner), knobs, tuned.among(knobs))
        is_forced = self._is_named_by_user(owner)
        self._forced_used |= is_forced
        if self._forced.configure is not None:
            return configure(str(owner), knobs, self._forced.configure(owner, knobs))
        return configure(str(owner), knobs, upgrade(self._forced.config) if is_forced else {})
