import importlib
import os
import sys

import pytest

from tilewright.dispatch import plugins


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a plugin as pip would, for this process and for those that it starts. Returns the folder."""
    (site := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def install(name, source=None, module=None):
        (info := site / f"tilewright_{name}-1.0.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tilewright-{name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[tilewright]\n{name} = {module or name}\n")
        if source is not None:
            (site / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        plugins.installed.cache_clear()
        return site

    yield install
    plugins.installed.cache_clear()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(site)):
            del sys.modules[name]
