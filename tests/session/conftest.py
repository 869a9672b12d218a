import pytest


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("sessions")


@pytest.fixture(autouse=True)
def cache_dir(shared_cache, monkeypatch):
    """Most of these tests open the same model, which is then compiled once."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(shared_cache))
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    return shared_cache
