"""Redirects the real package's classes to ours.

The classes are changed in place, so it makes no difference who has already imported them or derived from them. As a new
session is initialised, it is given a class in which ours comes just before the real one:

    Library's subclass -> onnxruntime.InferenceSession
    Library's subclass -> ours -> onnxruntime.InferenceSession

So `isinstance`, overrides and `super()` work as before, and the session stays ours when the patch is undone.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from tilewright.onnxruntime.binding import IOBinding
from tilewright.onnxruntime.environment import session_defaults, set_seed
from tilewright.onnxruntime.options import SessionOptions
from tilewright.onnxruntime.real_options import noted_options, without_adapter
from tilewright.onnxruntime.session import InferenceSession

_ADDING_METHODS = [name for name in vars(SessionOptions) if name.startswith(("add_", "register_"))]


def redirect(real: Any, session_class: type[InferenceSession], changes: contextlib.ExitStack) -> None:
    """Have the real package make sessions of `session_class`, until `changes` is closed."""

    def replace(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace a function by one that is made from it. An older release may not have it."""
        if not hasattr(owner, name):
            return
        if name in vars(owner):
            changes.callback(setattr, owner, name, vars(owner)[name])
        else:
            changes.callback(delattr, owner, name)
        original = getattr(owner, name)
        replacement = functools.wraps(original)(make(original))
        replacement.without_patch = original  # type: ignore[attr-defined]
        setattr(owner, name, replacement)

    def initialise_session(session: Any, *arguments: Any, **options: Any) -> None:
        _adopt(session, session_class, real.InferenceSession)
        session_class.__init__(session, *arguments, **options)

    def binding_initialiser(original: Any) -> Any:
        def initialise(binding: Any, session: Any) -> None:
            if isinstance(session, InferenceSession):
                _adopt(binding, IOBinding, real.IOBinding)
                IOBinding.__init__(binding, session)
            else:
                original(binding, session)

        return initialise

    replace(real.InferenceSession, "__init__", lambda original: initialise_session)
    replace(real.IOBinding, "__init__", binding_initialiser)
    for ours, theirs in ((InferenceSession, real.InferenceSession), (IOBinding, real.IOBinding)):
        for name in vars(ours):
            if not name.startswith("_"):
                replace(theirs, name, functools.partial(_forwarding, ours, name))

    replace(real.SessionOptions, "__init__", _followed_by(_start_noting))
    for name in _ADDING_METHODS:
        replace(real.SessionOptions, name, _followed_by(functools.partial(_note, name)))
    replace(real.RunOptions, "__init__", _followed_by(without_adapter.add))
    replace(real.RunOptions, "add_active_adapter", _followed_by(lambda options, _: without_adapter.discard(options)))
    for noted in (noted_options, without_adapter):
        changes.callback(noted.clear)  # Later additions would be missed.
    replace(real, "set_seed", _followed_by(set_seed))
    changes.callback(session_defaults.pop, "seed", None)


def _forwarding(ours: type, name: str, original: Any) -> Any:
    """Make a method for calls that name the real class, as in `onnxruntime.InferenceSession.run(self, ...)`."""

    def method(instance: Any, *arguments: Any, **options: Any) -> Any:
        chosen = getattr(ours, name) if isinstance(instance, ours) else original
        return chosen(instance, *arguments, **options)

    return method


def _followed_by(afterwards: Callable[..., None]) -> Callable[[Any], Any]:
    def make(original: Any) -> Any:
        def function(*arguments: Any) -> None:
            original(*arguments)
            afterwards(*arguments)

        return function

    return make


def _start_noting(options: Any) -> None:
    noted_options[options] = SessionOptions()


def _note(method: str, options: Any, *arguments: Any) -> None:
    if options in noted_options:
        getattr(noted_options[options], method)(*arguments)


def _adopt(instance: Any, ours: type, theirs: type) -> None:
    if not isinstance(instance, ours):
        original: Any = type(instance)
        instance.__class__ = _adopting_class(original, ours, theirs)


@functools.cache
def _adopting_class(original: Any, ours: type, theirs: type) -> type:
    """Derive a class from `original` in which `ours` comes just before `theirs`."""

    def reduce(instance: Any, protocol: int) -> tuple[Any, ...]:
        """A subclass may make itself picklable, and pickle can find only the original class by name."""
        return object.__new__, (original,), instance.__getstate__()

    if original is theirs:
        return type(theirs.__name__, (ours, theirs), {"__module__": __name__})
    members: dict[str, Any] = {"__module__": original.__module__, "__slots__": ()}
    if hasattr(original, "__setstate__") and original.__reduce__ is object.__reduce__:
        members["__reduce_ex__"] = reduce
    return type(original.__name__, (original, _adopting_class(theirs, ours, theirs)), members)
