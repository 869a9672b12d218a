"""One case of the kit. It draws workloads until the target accepts one, and then checks that one."""

import itertools
import shlex
import textwrap
import unittest
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewright.dispatch import plugins
from tilewright.dispatch.registry import TemplateKey
from tilewright.dispatch.template import Decline, Rule, Template
from tilewright.errors import Error, LimitError
from tilewright.graph.graph import Graph, call_of
from tilewright.ir.tensor import Tensor
from tilewright.runtime.options import Options
from tilewright.testing import graphs
from tilewright.testing.draw import Draw, Maker
from tilewright.testing.layers import LAYERS, with_epilogue
from tilewright.testing.operators import OPERATORS
from tilewright.testing.trial import Trial

GRAPHS = {f"fusion/{maker.__name__}": maker for maker in graphs.FUSIONS}
GRAPHS |= {f"model/{maker.__name__}": maker for maker in graphs.MODELS}
_MAX_WORKLOADS = 400
_MAX_WORKLOADS_WITHOUT_OWNER = 6
_MAX_RANDOM_CONFIGS = 20


class Failure(Error, AssertionError):
    """A case has found a fault."""


class Unchecked(Error, unittest.SkipTest):
    """A case could compare nothing, and the message says why. pytest and unittest count it as skipped."""


@dataclass(frozen=True)
class Case:
    """One check. Its id and its seed decide all that it draws."""

    id: str
    _options: Options
    _seed: int
    _small: bool
    _strict: bool
    _owner: TemplateKey | None
    """The template or rule that the case forces, if any."""

    def __str__(self) -> str:
        return self.id

    @property
    def command(self) -> str:
        """The shell command that repeats this case."""
        words = ["tilewright", "check", self._options.target, "--only", self.id]
        if self._options.device:
            words += ["--device", self._options.device]
        if self._options.precision != "float32":
            words += ["--precision", self._options.precision]
        if self._sample:
            words += ["--samples", str(self._sample + 1)]
        if self._seed:
            words += ["--seed", str(self._seed)]
        return shlex.join([*words, "--small"] if self._small else words)

    @property
    def _sample(self) -> int:
        """The number at the end of the id, or 0 if it has none."""
        return int(last) if (last := self.id.rpartition("/")[2]).isdecimal() else 0

    def run(self) -> list[str]:
        """Run the case, and raise `Failure` or `Unchecked` unless it passes.

        The result lists the refusals that it got past by drawing again.
        """
        __tracebackhide__ = True
        return self._run(lambda description: None)

    def _run(self, announce: Callable[[str], object]) -> list[str]:
        """Run the case. `announce` is given the workload and the configs before each step that may crash or hang."""
        __tracebackhide__ = True
        registry = plugins.installed()
        registry.resolve(self._options)  # A missing device is no fault of the case.
        owner = None if self._owner is None else registry.templates[self._owner]
        declines = Counter[str]()
        refusals = list[str]()
        trial = None
        try:
            for trial in self._trials(owner, announce):
                try:
                    self._build(trial, owner, refusals)
                except Decline as reason:
                    declines[f"declined: {reason}"] += 1
                    continue
                except LimitError as problem:
                    refusals.append(f"the default config is past a limit: {problem}")
                    break
                except Error:
                    if (why := trial.unsupported_dtype()) is None:
                        raise
                    refusals.append(why)
                    continue
                trial.verify()
                return refusals
        except Exception as problem:  # A plugin may raise anything.
            what = str(problem) if isinstance(problem, Error) else f"{type(problem).__name__}: {problem}"
            raise Failure(self._report(what, str(trial or ""))) from None if type(problem) is Error else problem
        reasons = refusals[-1:] + [reason for reason, _ in declines.most_common(1)]
        why = reasons[0] if reasons else "the kit has no workload for it"
        advice = "; a method workload(self, draw) can give it its own" if owner and not refusals else ""
        if self._strict:
            raise Failure(self._report(f"nothing was checked: {why}{advice}", ""))
        raise Unchecked(why + advice)

    def _report(self, what: str, description: str) -> str:
        """The message of a failure, with the workload and the command that repeats it."""
        details = "\n".join(filter(None, [description, f"repeat: {self.command}"]))
        return f"{self.id} on {self._options.target}: {what}\n{textwrap.indent(details, '  ')}"

    def _build(self, trial: Trial, owner: Template | Rule | None, refusals: list[str]) -> None:
        """Build a trial. A template's first sample, and every sixth, has the default config, and the others a random
        one.
        """
        forced = owner.full_name if owner else None
        for _ in range(_MAX_RANDOM_CONFIGS if owner and self._sample % 6 else 0):
            try:
                return trial.build(forced, is_random=True)
            except LimitError as problem:
                refusals.append(f"a config is past a limit: {problem}")
        return trial.build(forced, is_random=False)

    def _trials(self, owner: Template | Rule | None, announce: Callable[[str], object]) -> Iterator[Trial]:
        """The workloads to try, in order, until one is accepted."""
        kind, name = self.id.split("/")[:2]
        symbolic = {"op": False, "symbolic": True, "model": True}.get(kind)
        seed = [self._seed, zlib.crc32(self.id.encode())]
        if owner is None:
            maker = OPERATORS[name] if kind in ("op", "symbolic") else GRAPHS.get(self.id, graphs.random_graph)
            makers = iter([maker] * _MAX_WORKLOADS_WITHOUT_OWNER)
        else:
            makers = itertools.islice(_makers(owner, Draw(seed), self._sample), _MAX_WORKLOADS)
        for attempt, maker in enumerate(makers):
            results = maker(draw := Draw([*seed, attempt + 1], small=self._small, symbolic=symbolic))
            if isinstance(results, Tensor):
                results = [with_epilogue(draw, results) if owner else results]
            yield Trial(draw, results, self._options, announce)


def _makers(owner: Template | Rule, draw: Draw, sample: int) -> Iterator[Maker]:
    """The workloads to offer a template or a rule, the likeliest first. In every other sample, its own come first."""
    own = [owner.workload] if hasattr(owner, "workload") else []
    yield from own * (_MAX_WORKLOADS // 8 * (sample % 2 == 0))
    likely = LAYERS.get(owner.op or owner.name, [])
    if owner.op is None:
        others = [*dict.fromkeys(itertools.chain(*LAYERS.values(), OPERATORS.values(), graphs.FUSIONS))]
        yield from (draw.pick(*likely) for _ in range(_MAX_WORKLOADS // 8) if likely)
        yield from own * (_MAX_WORKLOADS // 8)
        while True:
            yield from (others[n] for n in draw.rng.permutation(len(others)))
    likely = likely or [maker for maker in OPERATORS.values() if _has_operator(maker, owner.op)]
    yield from (draw.pick(*likely) for _ in range(_MAX_WORKLOADS * 3 // 4) if likely)
    yield from own * _MAX_WORKLOADS


def _has_operator(maker: Maker, op: str) -> bool:
    """Whether a workload has a node of this operator."""
    results = maker(draw := Draw(0, small=True))
    return any(call_of(node).op == op for node in Graph(draw.inputs, results).nodes)
