"""What plugins register: backends and operators by name, and templates and rules by (op, target, name)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.dispatch.backend import Backend
from tilewright.dispatch.rewrites import Rewrite
from tilewright.dispatch.template import Decline, Rule, Template, Workload
from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, StepBlock
from tilewright.runtime.options import Options
from tilewright.schedule import Schedule
from tilewright.target import Target, host
from tilewright.target.micro_kernel import MicroKernel

Key = tuple[str | None, str, str]
"""(op, target key, name). A rule has no op."""


class Verdict(NamedTuple):
    """What became of a template or a rule that might have been used: its estimate, or the reason why it declined.

    It has neither if it was not asked, because one under a more specific key had accepted.
    """

    candidate: Template | Rule
    estimate: float | None = None
    reason: str | None = None


class Converter(NamedTuple):
    """Turns the nodes of one ONNX operator into tensors. Its name is "domain.OpType", or "OpType" in ONNX's own."""

    name: str
    convert: Callable[[Any], Tensor | tuple[Tensor, ...]]


class Registry:
    """What a plugin's `tilewright_register` adds to."""

    def __init__(self, catalogue: "Catalogue", plugin: str) -> None:
        self._catalogue, self._plugin = catalogue, plugin

    def add_backend(self, backend: Backend) -> None:
        if not isinstance(backend, Backend) or (backend.codegen is None) == (backend.interpreter is None):
            raise Error(f"add_backend takes a tw.Backend with either a codegen or an interpreter, got {backend!r}")
        self._catalogue.claim(backend.name, self._plugin)
        self._catalogue.backends[backend.name] = backend

    def add_templates(self, *classes: type[Template] | type[Rule]) -> None:
        """Add templates and rules."""
        for cls in classes:
            keyed = isinstance(cls, type) and hasattr(cls, "target") and hasattr(cls, "name")
            if not keyed or not issubclass(cls, Rule if getattr(cls, "op", None) is None else Template):
                raise Error(f"{cls!r} must be a tw.Template with op, target and name, or a tw.Rule with the last two")
            key = (cls.op, cls.target, cls.name)
            self._catalogue.claim(key, self._plugin)
            self._catalogue.templates[key] = cls()

    def add_operators(self, *operators: Callable[..., Tensor]) -> None:
        """Claim their names, so that another plugin's templates and operators are not mistaken for these."""
        for operator in operators:
            if not isinstance(name := getattr(operator, "op", None), str):
                raise Error(f"{operator!r} must be a function that is marked with @tw.ops.operator()")
            self._catalogue.claim(("operator", name), self._plugin)

    def add_converters(self, *converters: Converter) -> None:
        for converter in converters:
            if not isinstance(converter, Converter):
                raise Error(f"{converter!r} must be a function that is marked with @tilewright.plugin.onnx.converter")
            self._catalogue.claim(("ONNX operator", converter.name), self._plugin)
            self._catalogue.converters[converter.name] = converter

    def add_rewrites(self, *rewrites: Rewrite) -> None:
        """Add rewrites of the model graph. Those of one phase are tried in the order in which they were added."""
        for rewrite in rewrites:
            if not isinstance(rewrite, Rewrite):
                raise Error(f"{rewrite!r} must be a function that is marked with @rewrite(name, pattern)")
            self._catalogue.claim(("rewrite", rewrite.name), self._plugin)
            self._catalogue.rewrites[rewrite.name] = rewrite

    def add_micro_kernels(self, *kernels: MicroKernel) -> None:
        """Add micro-kernels for the CPU's matrix product."""
        for kernel in kernels:
            if not isinstance(kernel, MicroKernel):
                raise Error(f"add_micro_kernels takes instances of MicroKernel, got {kernel!r}")
            self._catalogue.micro_kernels.append(kernel)

    def add_former_names(self, names: Mapping[str, str]) -> None:
        """Map the full name that a template once had to the full name of the one that now does its work.

        Tuning logs and `template=` may then go on using the former name.
        """
        for former, current in names.items():
            if not all(isinstance(name, str) and name.count("/") in (1, 2) for name in (former, current)):
                raise Error(f"{former!r} and {current!r} must both be full names, such as 'gpu/conv2d/direct'")
            self._catalogue.claim(("former name", former), self._plugin)
            self._catalogue.former_names[former] = current


class Catalogue:
    """All that the plugins have added, and the choice among it."""

    def __init__(self) -> None:
        self.backends: dict[str, Backend] = {}
        self.templates: dict[Key, Template | Rule] = {}
        self.converters: dict[str, Converter] = {}
        self.rewrites: dict[str, Rewrite] = {}
        self.micro_kernels: list[MicroKernel] = []
        self.former_names: dict[str, str] = {}
        self.plugin_of: dict[str | Key | tuple[str, str], str] = {}
        """Who added each backend, each template, each ("operator", name) and each ("ONNX operator", name)."""
        self.failures: dict[str, str] = {}
        """Why each plugin that was left out was."""

    def claim(self, key: str | Key | tuple[str, str], plugin: str) -> None:
        self._require_free(key, plugin)
        self.plugin_of[key] = plugin

    def merge(self, other: "Catalogue") -> None:
        """Take all that another catalogue holds, or on a clash none of it."""
        for key, plugin in other.plugin_of.items():
            self._require_free(key, plugin)
        self.backends |= other.backends
        self.templates |= other.templates
        self.converters |= other.converters
        self.rewrites |= other.rewrites
        self.micro_kernels += other.micro_kernels
        self.former_names |= other.former_names
        self.plugin_of |= other.plugin_of

    def backend(self, target: str) -> Backend:
        """Find the backend of a target such as "cpu" or "cpu:x86-64-v3"."""
        name = target.partition(":")[0]
        if name not in self.backends:
            raise Error(
                f"unknown target '{name}'; the installed targets are {', '.join(sorted(self.backends))}, and each "
                f"other comes with a plugin (pip install ./plugins/NAME){self.left_out()}"
            )
        return self.backends[name]

    def left_out(self) -> str:
        """For the end of a message about something that a plugin might have supplied."""
        return "".join(f"; plugin '{plugin}' failed to load: {why}" for plugin, why in self.failures.items())

    def resolve(self, options: Options) -> tuple[Backend, Target]:
        backend = self.backend(options.target)
        if options.target == "cpu":
            backend = next((other for other in self.backends.values() if other.claims_host()), backend)
        target = backend.describe(replace(options, records=None)).with_micro_kernels(self.micro_kernels)
        place = "" if options.device is None or options.is_stand_in else f", device {options.device}"
        return backend, replace(
            target,
            hardware=target.hardware or host.processor_name() + place,
            precision=options.precision,
            allows_winograd=options.winograd,
            is_export=options.is_export,
        )

    def candidates(self, op: str | None, target: Target) -> list[Any]:
        """The templates for an operator (the rules, for None) on a target, from its most specific key on."""
        return [found for key in target.keys for (o, t, _), found in self.templates.items() if (o, t) == (op, key)]

    def is_called(self, owner: Template | Rule, name: str | None, target: Target) -> bool:
        """Whether `name` is a template's or a rule's name or full name, or one that it had on this target before."""
        if name is None:
            return False
        formerly = [former for former, current in self.former_names.items() if current == owner.full_name]
        full_names = [owner.full_name, *(former for former in formerly if former.partition("/")[0] in target.keys)]
        return any(name in (full_name, full_name.rpartition("/")[2]) for full_name in full_names)

    def choose_template(self, work: Workload, forced: str | None = None) -> tuple[Template | None, list[Verdict]]:
        """None if every template declines, which leaves the operator to the rules. A forced one may not decline."""
        candidates = self.candidates(work.op, work.target)
        named = [template for template in candidates if self.is_called(template, forced, work.target)]
        template, verdicts = _cheapest(named or candidates, work)
        if named and template is None:
            raise Decline(_reasons(verdicts))
        return template, verdicts

    def named(self, name: str, op: str | None, *subject: Any) -> Any:
        """The template (the rule, for no `op`) with this full name, which must accept what its `check` is given."""
        target = subject[-1] if op is None else subject[0].target
        current = self.former_names.get(name, name)
        found = [candidate for candidate in self.candidates(op, target) if candidate.full_name == current]
        if not found or (op is None and found[0].is_for_steps != isinstance(subject[1], StepBlock)):
            raise Error(f"target '{target}' has no {'rule' if op is None else 'template'} '{name}' for this kernel")
        accepting, verdicts = _cheapest(found, *subject)
        if accepting is None:
            raise Error(_reasons(verdicts))
        return accepting

    def choose_rule(
        self, s: Schedule, block: Block, target: Target, preferred: str | None = None
    ) -> tuple[Rule, list[Verdict]]:
        is_step = isinstance(block, StepBlock)
        candidates = [rule for rule in self.candidates(None, target) if rule.is_for_steps == is_step]
        named = [rule for rule in candidates if self.is_called(rule, preferred, target)]
        rule, verdicts = _cheapest(named, s, block, target)
        if rule is None:
            rule, verdicts = _cheapest(candidates, s, block, target)
        if rule is None:
            raise Decline(f"target '{target}' cannot schedule {block!r}: {_reasons(verdicts) or 'it has no rules'}")
        return rule, verdicts

    def _require_free(self, key: str | Key | tuple[str, str], plugin: str) -> None:
        if key in self.plugin_of:
            parts = ("target", key) if isinstance(key, str) else key
            what = f"{parts[0]} '{parts[1]}'" if len(parts) == 2 else str(self.templates[parts])
            raise Error(f"{what} is registered by both plugin '{self.plugin_of[key]}' and plugin '{plugin}'")


def _cheapest(candidates: Sequence[Any], *subject: object) -> tuple[Any, list[Verdict]]:
    """The cheapest candidate that accepts, under the first key where any does; and the verdict on each."""
    best, least, verdicts = None, 0.0, []
    for candidate in candidates:
        if best is not None and candidate.target != best.target:
            verdicts.append(Verdict(candidate))
            continue
        try:
            candidate.check(*subject)
        except Decline as reason:
            verdicts.append(Verdict(candidate, None, str(reason)))
            continue
        verdicts.append(Verdict(candidate, estimate := candidate.estimate(*subject)))
        if best is None or estimate < least:
            best, least = candidate, estimate
    return best, verdicts


def _reasons(verdicts: Sequence[Verdict]) -> str:
    return "; ".join(f"{verdict.candidate} declines: {verdict.reason}" for verdict in verdicts)
