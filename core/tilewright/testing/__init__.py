"""The conformance kit: checks a target, and each template and rule that it can use, against `reference`.

@pytest.mark.parametrize("case", tilewright.testing.cases("mine", device="emulated"), ids=str)
def test_conformance(case):
    case.run()
"""

import fnmatch
from collections.abc import Sequence

from tilewright.dispatch import plugins
from tilewright.dispatch.registry import TemplateKey
from tilewright.errors import Error
from tilewright.runtime.options import Options
from tilewright.testing.case import GRAPHS, Case, Failure, Unchecked
from tilewright.testing.draw import Draw
from tilewright.testing.operators import OPERATORS

__all__ = ["Case", "Draw", "Failure", "Unchecked", "cases"]


def cases(
    target: str,
    *,
    device: str | int | None = None,
    only: str | Sequence[str] = (),
    samples: int = 6,
    seed: int = 0,
    precision: str = "float32",
    small: bool = False,
    strict: bool = False,
) -> list[Case]:
    """List the checks of a target, always in the same order. Nothing is drawn or built until one is run.

    `only` keeps those whose ids match a pattern or lie under it, such as "template/mine" or "op/conv*". Each template
    and rule gets `samples` pairs of a workload and a config. `small` keeps workloads small, for a slow simulator.
    With `strict`, a case that can check nothing fails.
    """
    options = Options.checked(target, 2, device, precision)
    registry = plugins.installed()
    for name, value, least in (("samples", samples, 1), ("seed", seed, 0)):
        if not isinstance(value, int) or value < least:
            raise Error(f"{name} must be a whole number, {least} or more, got {value!r}")
    keys = registry.backend(target).keys or registry.resolve(options)[1].keys
    found: dict[str, TemplateKey | None] = {
        f"{kind}/{name}": None for kind in ("op", "symbolic") for name in sorted(OPERATORS)
    }
    for key, owner in sorted(registry.templates.items(), key=lambda item: item[1].full_name):
        if owner.target in keys:
            found |= {f"template/{owner.full_name}/{n}": key for n in range(samples)}
    found |= dict.fromkeys([*(f"fusion/random/{n}" for n in range(samples)), *GRAPHS])

    kept: set[str] = set()
    for pattern in only or ["*"] if isinstance(only, list | tuple) else [only]:
        if not isinstance(pattern, str):
            raise Error(f"only must be a pattern or a list of them, such as 'op/conv*', got {only!r}")
        matches = fnmatch.filter(found, pattern) + fnmatch.filter(found, f"{pattern.rstrip('/')}/*")
        if not matches:
            raise Error(f"no case of target '{target}' matches {pattern!r}; see 'tilewright check {target} --list'")
        kept.update(matches)
    return [Case(name, options, seed, small, strict, key) for name, key in found.items() if name in kept]
