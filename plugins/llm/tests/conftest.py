import pytest
from seeded_models import CONFIGS, RECITED, write_gguf, write_reciter

import tilewright_llm


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


def compiled(source, cache, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(cache))
        return tilewright_llm.load(source, **options)


@pytest.fixture(scope="session")
def llama(tmp_path_factory, shared_cache):
    file = write_gguf(tmp_path_factory.mktemp("llama") / "model.gguf", CONFIGS["llama"])
    return compiled(file, shared_cache, threads=2, cache_dtype="float32")


@pytest.fixture(scope="session")
def reciter_folder(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), RECITED)


@pytest.fixture(scope="session")
def reciter(reciter_folder, shared_cache):
    return compiled(reciter_folder, shared_cache, threads=1)
