"""The commands that show what is installed and stored: `targets`, `templates`, `doctor` and `cache`."""

from collections.abc import Sequence
from typing import Any

import click

from tilewright.tools.cli.options import JSON
from tilewright.tools.cli.terminal import print_json, print_table


def _show(rows: Sequence[dict[str, Any]], keys: Sequence[str], as_json: bool) -> None:
    if as_json:
        print_json(rows)
    else:
        print_table(keys, [[row[key] for key in keys] for row in rows])


@click.command()
@JSON
def targets(as_json: bool) -> None:
    """List the installed targets."""
    from tilewright.dispatch import plugins

    registry = plugins.installed()
    rows = [
        {"target": name, "plugin": registry.plugin_of[name], "summary": backend.summary}
        for name, backend in sorted(registry.backends.items())
    ]
    _show(rows, ["target", "plugin", "summary"], as_json)


@click.command()
@click.option("-t", "--target", help="Only those that this target can use.")
@click.option("--op", help="Only those for this operator.")
@JSON
def templates(target: str | None, op: str | None, as_json: bool) -> None:
    """List the registered templates, and the rules, whose operator is shown as *."""
    from tilewright.dispatch import plugins
    from tilewright.runtime.options import Options

    registry = plugins.installed()
    keys = None if target is None else registry.backend(target).keys or registry.resolve(Options(target, 1))[1].keys
    rows = [
        {"op": key[0] or "*", "target": key[1], "template": key[2], "plugin": registry.plugin_of[key]}
        for key in sorted(registry.templates, key=lambda key: (key[1], key[0] is None, key[0] or "", key[2]))
        if (keys is None or key[1] in keys) and op in (None, key[0] or "*")
    ]
    _show(rows, ["op", "target", "template", "plugin"], as_json)


@click.command()
@JSON
def doctor(as_json: bool) -> None:
    """List the plugins, their devices and their emulators; and what is missing, with the way to install it."""
    from tilewright.dispatch import plugins
    from tilewright.dispatch.backend import Finding

    registry = plugins.installed()
    registry.load_templates()
    found = []
    for plugin in dict.fromkeys(registry.plugin_of.values()):
        backends = [backend for name, backend in registry.backends.items() if registry.plugin_of[name] == plugin]
        templates = sum(registry.plugin_of[key] == plugin for key in registry.templates)
        targets = "".join(f"target '{backend.name}', " for backend in backends)
        keys = (key for key, owner in registry.plugin_of.items() if owner == plugin and isinstance(key, tuple))
        operators = "".join(f"{key[0]} '{key[1]}', " for key in keys if len(key) == 2)
        found.append((plugin, Finding("plugin", f"{targets}{operators}{templates} templates and rules")))
        for backend in backends:
            try:
                found += [(plugin, finding) for finding in backend.diagnose()]
            except Exception as problem:  # One broken driver must not hide the others.
                found.append((plugin, Finding("checks", f"{type(problem).__name__}: {problem}", "repair its driver")))
    found += [
        (name, Finding("plugin", why, "reinstall it, or uninstall it")) for name, why in registry.failures.items()
    ]
    rows = [
        {
            "plugin": plugin,
            "subject": subject,
            "status": "missing" if remedy else "ok",
            "detail": detail,
            "remedy": remedy,
        }
        for plugin, (subject, detail, remedy) in found
    ]
    if not as_json:
        rows = [row | {"detail": f"{row['detail']}; {row['remedy']}"} if row["remedy"] else row for row in rows]
    _show(rows, ["plugin", "subject", "status", "detail"], as_json)


@click.command()
@click.argument("action", type=click.Choice(["info", "dir", "clear"]), default="info")
def cache(action: str) -> None:
    """Show the compile cache's size, print its folder, or clear it."""
    from tilewright.runtime import cache as store

    sizes = [stat.st_size for _, stat in store.entries()]
    models = sum(path.suffix == ".twc" for path, _ in store.entries())
    if action == "dir":
        click.echo(store.folder())
    elif action == "clear":
        store.clear()
        click.echo(f"removed {models} compiled models, {sum(sizes) / 2**20:.1f} MB")
    else:
        size = f"{sum(sizes) / 2**20:.1f} MB of {store.limit_bytes() >> 20} MB"
        print_table(["", ""], [("folder", store.folder()), ("models", models), ("size", size)])
