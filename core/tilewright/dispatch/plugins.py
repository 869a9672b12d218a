"""The plugin hook, and the registry that the installed plugins fill. The built-in backends come in the same way."""

import functools
import importlib.metadata
import logging
from collections.abc import Iterable

import pluggy

from tilewright.dispatch.registry import Registry

GROUP = "tilewright"

hookimpl = pluggy.HookimplMarker(GROUP)
_hookspec = pluggy.HookspecMarker(GROUP)


class Hooks:
    @_hookspec
    def tilewright_register(self, registry: Registry) -> None:
        """Add the plugin's backends, templates and rules. Import no driver here."""


def load(entry_points: Iterable[importlib.metadata.EntryPoint]) -> Registry:
    """Plugins load in order of name, ours first. One that fails or clashes is reported and left out whole."""
    registry = Registry()
    for point in sorted(entry_points, key=lambda point: (not point.value.startswith("tilewright."), point.name)):
        try:
            manager = pluggy.PluginManager(GROUP)
            manager.add_hookspecs(Hooks)
            manager.register(point.load(), point.name)
            manager.check_pending()
            if not manager.hook.tilewright_register.get_hookimpls():
                raise LookupError("it has no tilewright_register function marked with @tw.hookimpl")
            own = Registry(point.name)
            manager.hook.tilewright_register(registry=own)
            registry.merge(own)
        except Exception as problem:
            registry.failures[point.name] = why = " ".join(f"{type(problem).__name__}: {problem}".split())
            logging.getLogger("tilewright").warning("plugin '%s' is left out: %s", point.name, why)
    return registry


@functools.cache
def installed() -> Registry:
    return load(importlib.metadata.entry_points(group=GROUP))
