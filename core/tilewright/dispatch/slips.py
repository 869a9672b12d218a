"""Turns a slip in a template or a rule into an error that names both the slip and the template.

A class is checked once, when it is registered. From then on, each call of one of its methods is watched: what it
returns is checked, and an exception that it raises is made to say which template and which method it came from.
"""

import abc
import difflib
import functools
import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

from tilewright.dispatch.knobs import Choice
from tilewright.dispatch.stages import Stages
from tilewright.dispatch.template import Decline, Rule, Template, Workload, title_of
from tilewright.errors import Error, LimitError
from tilewright.ir.tensor import Tensor
from tilewright.ops.definition import is_operator, operator_names

_METHODS = ("check", "estimate", "layouts", "stages_input", "knobs", "variants", "upgrade", "compute", "schedule")
_MISTAKES = (AttributeError, LookupError, NameError, TypeError, ValueError)
"""The exceptions that Python raises for faulty code. Others, such as `MemoryError`, are not the template's doing."""


def checked_instance(cls: Any) -> Template | Rule:
    """An instance of a template or a rule whose methods are watched. A class with a slip in it is an error."""
    is_keyed = isinstance(cls, type) and hasattr(cls, "target") and hasattr(cls, "name")
    if is_keyed and not isinstance(op := getattr(cls, "op", None), str | None):
        raise Error(f"the op of {cls.__name__} must be an operator's name, such as 'dense', got {op!r}")
    if not is_keyed or not issubclass(cls, Rule if getattr(cls, "op", None) is None else Template):
        raise Error(f"{cls!r} must be a tw.Template with op, target and name, or a tw.Rule with the last two")
    _require_no_misspelt_member(cls)
    if inspect.isabstract(cls):
        raise Error(f"{title_of(cls)} has no method {' or '.join(map(repr, sorted(cls.__abstractmethods__)))}")
    if cls.op is not None:
        _require_known_operator(cls)
    owner: Template | Rule = cls()
    for method in _METHODS:
        if hasattr(Rule if cls.op is None else Template, method):
            setattr(owner, method, functools.partial(_call, owner, method))
    return owner


def own_classes(cls: type) -> list[type]:
    """A class and those of its bases that are not tilewright's."""
    return [
        base for base in cls.__mro__ if not base.__module__.startswith("tilewright.") and base not in (abc.ABC, object)
    ]


def names_used_by(classes: Iterable[type]) -> set[str]:
    """Every attribute and global name that the methods of these classes mention."""

    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from names(constant)

    members = (member for cls in classes for member in vars(cls).values())
    functions = (getattr(member, "fget", None) or getattr(member, "func", member) for member in members)
    codes = (getattr(getattr(function, "__wrapped__", function), "__code__", None) for function in functions)
    return {name for code in codes if code is not None for name in names(code)}


def _require_no_misspelt_member(cls: type[Template] | type[Rule]) -> None:
    """Refuse a public member that overrides nothing, that no method uses, and whose name is close to a known one."""
    own = own_classes(cls)
    inherited = {name for base in cls.__mro__ if base not in own for name in vars(base)} | {"workload"}
    members = {name: base for base in own for name in vars(base) if not name.startswith("_")}
    for name in sorted(members.keys() - inherited - names_used_by(own)):
        left_alone = [known for known in inherited - vars(members[name]).keys() if not known.startswith("_")]
        if meant := difflib.get_close_matches(name, left_alone, n=1, cutoff=0.75):
            raise Error(
                f"{title_of(cls)} has '{name}', which overrides nothing and is never used; did you mean '{meant[0]}'? "
                "If not, start its name with an underscore"
            )


def _require_known_operator(cls: type[Template]) -> None:
    """A name with a dot may be an operator of a package that is not imported yet, so only a near miss is refused."""
    assert cls.op is not None
    if is_operator(cls.op):
        return
    meant = difflib.get_close_matches(cls.op, operator_names(), n=1, cutoff=0.9 if "." in cls.op else 0.6)
    if meant or "." not in cls.op:
        advice = f"did you mean '{meant[0]}'?" if meant else "define it with @tw.ops.operator first"
        raise Error(f"{title_of(cls)} is for the operator '{cls.op}', which does not exist; {advice}")


def _call(owner: Template | Rule, method: str, *args: Any, **kwargs: Any) -> Any:
    try:
        returned = getattr(type(owner), method)(owner, *args, **kwargs)
        return _CHECKS[method](returned, *args, *kwargs.values()) if method in _CHECKS else returned
    except (Decline, LimitError):  # These are answers, and not slips.
        raise
    except Error as problem:
        if not str(problem).startswith(str(owner)):  # One watched method may call another.
            problem.args = (f"{owner}, in {method}: {problem}", *problem.args[1:])
        raise
    except _MISTAKES as problem:
        raise Error(f"{owner}, in {method}: {type(problem).__name__}: {problem}{_place(owner, problem)}") from problem


def _place(owner: Template | Rule, problem: Exception) -> str:
    """The last line that an exception passed in the modules that define a template."""
    modules = {base.__module__ for base in own_classes(type(owner)) or type(owner).__mro__}
    lines = [
        f" (line {line} of {Path(frame.f_code.co_filename).name})"
        for frame, line in traceback.walk_tb(problem.__traceback__)
        if frame.f_globals.get("__name__") in modules
    ]
    return lines[-1] if lines else ""


def _checked_verdict(returned: Any, *_: Any) -> None:
    if returned is False or isinstance(returned, Decline):
        raise Error(f"it returned {returned!r}; to decline, raise tw.Decline(reason)")


def _checked_estimate(returned: Any, *_: Any) -> Any:
    if not isinstance(returned, numbers.Real) or math.isnan(returned):
        raise Error(f"it must return a number, got {returned!r}")
    return returned


def _checked_layouts(returned: Any, work: Workload) -> Any:
    if not isinstance(returned, Mapping):
        raise Error(f"it must return a dict, such as {{'layout': 'NHWC'}}, got {returned!r}")
    for name in returned:
        if name not in work.attrs:
            known = " and ".join(f"'{known}'" for known in ("layout", "out_layout") if known in work.attrs)
            raise Error(f"it asks for a '{name}', but operator '{work.op}' has {known or 'no layouts'}")
    return returned


def _checked_knobs(returned: Any, *_: Any) -> Any:
    if not isinstance(returned, Mapping):
        raise Error(f"it must return a dict with a tw.Choice for each knob, got {returned!r}")
    for name, knob in returned.items():
        if not isinstance(knob, Choice):
            raise Error(f"knob '{name}' must be a tw.Choice, got {knob!r}")
    return returned


def _checked_stages(returned: Any, work: Workload, *_: Any) -> Stages:
    if not isinstance(returned, Tensor | Stages):
        raise Error(f"it must return a tensor or a tw.Stages, got {type(returned).__name__}")
    return returned if isinstance(returned, Stages) else Stages.between(work.inputs, returned)


_CHECKS: dict[str, Callable[..., Any]] = {
    "check": _checked_verdict,
    "estimate": _checked_estimate,
    "layouts": _checked_layouts,
    "knobs": _checked_knobs,
    "compute": _checked_stages,
}
"""For each method whose result is checked: a function of that result and the method's arguments."""
