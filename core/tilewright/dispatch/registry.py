"""What plugins register: backends and operators by name, and templates and rules by (op, target, name)."""

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tilewright.dispatch.backend import Backend
from tilewright.dispatch.front_end import FrontEnd
from tilewright.dispatch.rewrites import Rewrite
from tilewright.dispatch.slips import checked_instance
from tilewright.dispatch.template import Decline, Rule, Template, Workload
from tilewright.dispatch.versions import INTERFACE, require_unchanged_since
from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, StepBlock
from tilewright.runtime.options import Options
from tilewright.schedule import Schedule
from tilewright.target import Target, host
from tilewright.target.micro_kernel import MicroKernel

TemplateKey: TypeAlias = tuple[str | None, str, str]
"""(op, target key, name). A rule has no op."""
Claim: TypeAlias = str | TemplateKey | tuple[str, str]
"""What only one plugin may register: a backend's name, a template's key, or a kind and a name, as ("rewrite", name)."""
TemplateLoader: TypeAlias = Callable[[], Iterable[type[Template] | type[Rule]]]


class Verdict(NamedTuple):
    """What became of a template or a rule that might have been used: its estimate, or the reason why it declined."""

    candidate: Template | Rule
    estimate: float | None = None
    reason: str | None = None


class PluginConverter(NamedTuple):
    """Turns the nodes of one ONNX operator into tensors. Its name is "domain.OpType", or "OpType" in ONNX's own."""

    name: str
    convert: Callable[[Any], Tensor | tuple[Tensor, ...]]


class _Deferred(NamedTuple):
    """The templates that a plugin has promised for one key, and that are not imported yet."""

    key: str
    load: TemplateLoader
    plugin: str
    version: int


class Registry:
    """What a plugin's `tilewright_register` adds to. `version` is that of the interface that the plugin declares."""

    def __init__(self, catalogue: "Catalogue", plugin: str, version: int = INTERFACE) -> None:
        self._catalogue = catalogue
        self._plugin = plugin
        self._version = version

    def add_backend(self, backend: Backend) -> None:
        if not isinstance(backend, Backend) or (backend.codegen is None) == (backend.interpreter is None):
            raise Error(f"add_backend takes a tw.Backend with either a codegen or an interpreter, got {backend!r}")
        self._catalogue.claim(backend.name, self._plugin)
        self._catalogue.backends[backend.name] = backend

    def add_front_end(self, front_end: FrontEnd) -> None:
        """Add a reader for a kind of model, which `tw.compile`, `tw.export`, `tw.tune` and the commands then take."""
        if not isinstance(front_end, FrontEnd):
            raise Error(f"add_front_end takes a FrontEnd, got {front_end!r}")
        self._catalogue.claim(("front end", front_end.name), self._plugin)
        self._catalogue.front_ends[front_end.name] = front_end

    def add_templates(self, *classes: type[Template] | type[Rule]) -> None:
        """Add templates and rules."""
        for cls in classes:
            owner = checked_instance(cls)
            require_unchanged_since(self._version, cls)
            key = (cls.op, cls.target, cls.name)
            self._catalogue.claim(key, self._plugin)
            self._catalogue.loaded[key] = owner

    def add_templates_lazily(self, key: str, load: TemplateLoader) -> None:
        """Add the templates and rules under one key, which `load` imports and returns when first needed."""
        if not isinstance(key, str) or not callable(load) or isinstance(load, type):
            raise Error(f"add_templates_lazily takes a key and a function that gives templates, got {key!r}, {load!r}")
        self._catalogue.deferred.append(_Deferred(key, load, self._plugin, self._version))

    def add_operators(self, *operators: Callable[..., Tensor]) -> None:
        """Claim their names, so that another plugin's templates and operators are not mistaken for these."""
        for operator in operators:
            if not isinstance(name := getattr(operator, "op", None), str):
                raise Error(f"{operator!r} must be a function that is marked with @tw.ops.operator()")
            self._catalogue.claim(("operator", name), self._plugin)

    def add_converters(self, *converters: PluginConverter) -> None:
        for converter in converters:
            if not isinstance(converter, PluginConverter):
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
        self.loaded: dict[TemplateKey, Template | Rule] = {}
        """The templates and rules that have been imported so far."""
        self.deferred: list[_Deferred] = []
        self.converters: dict[str, PluginConverter] = {}
        self.front_ends: dict[str, FrontEnd] = {}
        self.rewrites: dict[str, Rewrite] = {}
        self.micro_kernels: list[MicroKernel] = []
        self.former_names: dict[str, str] = {}
        self.plugin_of: dict[Claim, str] = {}
        """Which plugin made each claim."""
        self.failures: dict[str, str] = {}
        """Why each plugin that was left out was."""
        self._incomplete: set[str] = set()
        """The plugins that were taken in, and whose lazy templates then failed to load."""
        self._loading = threading.RLock()

    @property
    def templates(self) -> Mapping[TemplateKey, Template | Rule]:
        """Every template and rule, whatever its key. Asking for them imports all that were added lazily."""
        self.load_templates()
        return self.loaded

    def claim(self, claim: Claim, plugin: str) -> None:
        self._require_free(claim, plugin)
        self.plugin_of[claim] = plugin

    def merge(self, other: "Catalogue") -> None:
        """Take all that another catalogue holds, or on a clash none of it."""
        # What was promised first comes first, so that laziness decides neither a clash nor a tie.
        self.load_templates({key for _, key, _ in other.loaded})
        self._merge(other)

    def _merge(self, other: "Catalogue") -> None:
        for claim, plugin in other.plugin_of.items():
            self._require_free(claim, plugin)
        self.backends |= other.backends
        self.loaded = self.loaded | other.loaded  # Another thread may be reading the old one.
        self.deferred += other.deferred
        self.front_ends |= other.front_ends
        self.converters |= other.converters
        self.rewrites |= other.rewrites
        self.micro_kernels += other.micro_kernels
        self.former_names |= other.former_names
        self.plugin_of |= other.plugin_of

    def load_templates(self, keys: Collection[str] | None = None) -> None:
        """Import the templates that were added lazily under these keys, or under any. A failure is reported."""
        with self._loading:
            for promise in [promise for promise in self.deferred if keys is None or promise.key in keys]:
                try:
                    self._merge(_fulfilled(promise))
                except (Exception, SystemExit) as problem:
                    self.leave_out(promise.plugin, problem, f"its templates under '{promise.key}' do not load: ")
                    self._incomplete.add(promise.plugin)
                self.deferred.remove(promise)

    def leave_out(self, plugin: str, problem: BaseException, context: str = "") -> None:
        """Note why a plugin cannot be used, and say so in one line of the log."""
        kind = "" if isinstance(problem, Error) else f"{type(problem).__name__}: "
        self.failures[plugin] = " ".join(f"{context}{kind}{problem}".split())
        logging.getLogger("tilewright").warning("plugin '%s' is left out: %s", plugin, self.failures[plugin])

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
        self.load_templates(target.keys)
        if (plugin := self.plugin_of[backend.name]) in self._incomplete:
            raise Error(f"target '{backend.name}' cannot be used, as plugin '{plugin}' failed: {self.failures[plugin]}")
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
        self.load_templates(target.keys)
        for_op = [owner for (owner_op, _, _), owner in self.loaded.items() if owner_op == op]
        return [owner for key in target.keys for owner in for_op if owner.target == key]

    def is_called(self, owner: Template | Rule, name: str | None, target: Target) -> bool:
        """Whether `name` is a template's or a rule's name or full name, or one that it had on this target before."""
        if name is None:
            return False
        formerly = [former for former, current in self.former_names.items() if current == owner.full_name]
        full_names = [owner.full_name, *(former for former in formerly if former.partition("/")[0] in target.keys)]
        return any(name in (full_name, full_name.rpartition("/")[2]) for full_name in full_names)

    def choose_template(self, work: Workload, forced: str | None = None) -> tuple[Template | None, list[Verdict]]:
        """The cheapest template under any of the target's keys, or None if all decline, and the verdict on each.

        A `forced` name means the most specific template of that name that accepts, and it is an error if none does.
        """
        candidates = self.candidates(work.op, work.target)
        named = [template for template in candidates if self.is_called(template, forced, work.target)]
        if not named:
            return _cheapest(candidates, work)
        template, verdicts = _first_accepting(named, work)
        if template is None:
            raise Decline(_reasons(verdicts))
        return template, verdicts

    def named(self, name: str, op: str | None, *subject: Any) -> Any:
        """The template (the rule, for no `op`) with this full name, which must accept what its `check` is given."""
        target = subject[-1] if op is None else subject[0].target
        current = self.former_names.get(name, name)
        found = [candidate for candidate in self.candidates(op, target) if candidate.full_name == current]
        if not found or (op is None and not _is_for(found[0], *subject[:2])):
            raise Error(f"target '{target}' has no {'rule' if op is None else 'template'} '{name}' for this kernel")
        accepting, verdicts = _first_accepting(found, *subject)
        if accepting is None:
            raise Error(_reasons(verdicts))
        return accepting

    def choose_rule(
        self, s: Schedule, block: Block, target: Target, preferred: str | None = None
    ) -> tuple[Rule, list[Verdict]]:
        """The `preferred` rule if it accepts a block, or else the cheapest that does; and the verdict on each."""
        candidates = [rule for rule in self.candidates(None, target) if _is_for(rule, s, block)]
        named = [rule for rule in candidates if self.is_called(rule, preferred, target)]
        rule, verdicts = _first_accepting(named, s, block, target)
        if rule is None:
            rule, verdicts = _cheapest(candidates, s, block, target)
        if rule is None:
            raise Decline(f"target '{target}' cannot schedule {block!r}: {_reasons(verdicts) or 'it has no rules'}")
        return rule, verdicts

    def _require_free(self, claim: Claim, plugin: str) -> None:
        if claim in self.plugin_of:
            parts = ("target", claim) if isinstance(claim, str) else claim
            what = f"{parts[0]} '{parts[1]}'" if len(parts) == 2 else str(self.loaded[parts])
            raise Error(f"{what} is registered by both plugin '{self.plugin_of[claim]}' and plugin '{plugin}'")


def _is_for(rule: Rule, s: Schedule, block: Block) -> bool:
    """Whether a rule is for this kind of block: a step of a serial block, the start of a scan, or any other."""
    starts_scan = bool(s.tree.plain_scan_from(block))
    return rule.is_for_steps == isinstance(block, StepBlock) and rule.is_for_scans == starts_scan


def _fulfilled(promise: _Deferred) -> Catalogue:
    """A catalogue of the templates that were promised, which must all be under the promised key."""
    own = Catalogue()
    Registry(own, promise.plugin, promise.version).add_templates(*promise.load())
    for owner in own.loaded.values():
        if owner.target != promise.key:
            raise Error(f"{owner} is under another key; add it by a call of its own")
    return own


def _cheapest(candidates: Sequence[Any], *subject: object) -> tuple[Any, list[Verdict]]:
    """The accepting candidate with the lowest estimate, or None, and the verdict on each. The first wins a tie."""
    verdicts = [_verdict(candidate, subject) for candidate in candidates]
    estimates = {verdict.candidate: verdict.estimate for verdict in verdicts if verdict.estimate is not None}
    return min(estimates, key=estimates.__getitem__, default=None), verdicts


def _first_accepting(candidates: Sequence[Any], *subject: object) -> tuple[Any, list[Verdict]]:
    """The first candidate that accepts, or None, and the verdict on each that was asked."""
    verdicts = []
    for candidate in candidates:
        verdicts.append(_verdict(candidate, subject))
        if verdicts[-1].reason is None:
            return candidate, verdicts
    return None, verdicts


def _reasons(verdicts: Sequence[Verdict]) -> str:
    """Why each of some candidates declined, for an error."""
    return "; ".join(f"{verdict.candidate} declines: {verdict.reason}" for verdict in verdicts)


def _verdict(candidate: Any, subject: Sequence[object]) -> Verdict:
    try:
        candidate.check(*subject)
    except Decline as reason:
        return Verdict(candidate, reason=str(reason))
    return Verdict(candidate, candidate.estimate(*subject))
