"""The plugin hook, and the catalogue that the installed plugins fill. The built-in backends come in the same way."""

import functools
import importlib.metadata
from collections.abc import Iterable

import pluggy

from tilewright.dispatch.registry import Catalogue, Registry
from tilewright.dispatch.versions import INTERFACE as INTERFACE
from tilewright.dispatch.versions import version_of
from tilewright.errors import Error

_GROUP = "tilewright"

hookimpl = pluggy.HookimplMarker(_GROUP)
_hookspec = pluggy.HookspecMarker(_GROUP)


class _Hooks:
    @_hookspec
    def tilewright_register(self, registry: Registry) -> None:
        """Add the plugin's backends, templates, rules, operators and converters. Import no driver here."""


def load(entry_points: Iterable[importlib.metadata.EntryPoint]) -> Catalogue:
    """Plugins load in order of name, ours first, each after those that it requires.

    One that fails or clashes is reported and left out whole.
    """
    catalogue = Catalogue()
    loaded: dict[str, str] = {}
    pending = sorted(entry_points, key=lambda point: (not point.value.startswith("tilewright."), point.name))

    def add(point: importlib.metadata.EntryPoint) -> None:
        pending.remove(point)
        try:
            if point.name in loaded:
                raise Error(f"both {loaded[point.name]} and {point.value} have that name; uninstall one")
            module = point.load()
            version = version_of(module)
            for name in _requirements(module):
                if needed := next((other for other in pending if other.name == name), None):
                    add(needed)
                if name not in loaded:
                    raise Error(f"it builds on plugin '{name}', which is left out or not installed")
            catalogue.merge(_registered(module, point.name, version))
            loaded[point.name] = point.value
        except (Exception, SystemExit) as problem:
            catalogue.leave_out(point.name, problem)

    while pending:
        add(pending[0])
    return catalogue


def _requirements(module: object) -> Iterable[str]:
    names = getattr(module, "TILEWRIGHT_REQUIRES", ())
    return [names] if isinstance(names, str) else names


def _registered(module: object, name: str, version: int) -> Catalogue:
    """A catalogue of what one plugin's hook adds."""
    manager = pluggy.PluginManager(_GROUP)
    own = Catalogue()
    manager.add_hookspecs(_Hooks)
    manager.register(module, name)
    manager.check_pending()
    if not manager.hook.tilewright_register.get_hookimpls():
        raise Error("it has no tilewright_register function marked with @tw.hookimpl")
    manager.hook.tilewright_register(registry=Registry(own, name, version))
    for backend in own.backends.values():
        backend.claims_host()  # Every compile for `cpu` asks this, so one that raises must not get in.
    return own


@functools.cache
def installed() -> Catalogue:
    return load(importlib.metadata.entry_points(group=_GROUP))
