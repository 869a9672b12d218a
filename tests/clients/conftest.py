"""Real libraries, unchanged, first on ONNX Runtime and then on tilewright. tox installs them, in two environments.

Each library is given local files, so it contacts no host of its own.
"""

import os
from pathlib import Path

import pytest

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

from huggingface_hub import hf_hub_download

import tilewright as tw
from tilewright.onnxruntime.engine import Engine


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(autouse=True)
def cache_dir(shared_cache, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(shared_cache))
    return shared_cache


@pytest.fixture
def on_both(monkeypatch):
    """Calls a function on ONNX Runtime, and again under the patch. Returns our result, and then its own.

    The second time, ONNX Runtime's engine is taken away, and exactly the files with these names must run on ours.
    """

    def call(function, *files):
        want = function()
        ran = set()
        execute = Engine.execute

        def execute_and_note(engine, *arguments):
            outputs = execute(engine, *arguments)
            ran.add(Path(engine.source).name)
            return outputs

        with monkeypatch.context() as changes, tw.patch_onnxruntime():
            changes.setattr("onnxruntime.capi._pybind_state.InferenceSession", None)
            changes.setattr(Engine, "execute", execute_and_note)
            got = function()
        assert ran == set(files)
        return got, want

    return call


@pytest.fixture(scope="session")
def texts():
    return ["A tensor compiler turns a model into machine code.", "Hi", "The cat sat on the mat. " * 9]


@pytest.fixture(scope="session")
def minilm():
    """A folder with MiniLM's ONNX file and its tokenizer."""
    names = ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json")
    paths = [hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in names]
    return Path(paths[-1]).parent


@pytest.fixture(scope="session")
def piper_voice():
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hf_hub_download("rhasspy/piper-voices", f"{name}.json")
    return Path(hf_hub_download("rhasspy/piper-voices", name))
