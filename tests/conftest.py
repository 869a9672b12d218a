import numpy as np
import pytest

from support import CPU_TARGETS


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long seeded sweeps")
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden files")


def pytest_configure(config):
    config.addinivalue_line("markers", "seeds(quick, full): how many seeds to give the `seed` argument")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("seeds"):
        metafunc.parametrize("seed", range(marker.args[metafunc.config.getoption("--full")]))


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["reference", "cpu"])
def target(request):
    return request.param


@pytest.fixture(params=CPU_TARGETS)
def cpu(request):
    return request.param
