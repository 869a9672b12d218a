"""Folders that onnxruntime-genai's builder writes, against its own engine."""

import itertools
import runpy
import sys

import numpy as np
import onnxruntime_genai as genai
import pytest
import transformers
from seeded_models import CONFIGS, IDS, STOPS, logits_of, write_checkpoint

import tilewright_llm


def of_genai(folder):
    """Each length is a prompt of its own, so that Phi-3 computes all of it with the frequencies for that length."""
    model = genai.Model(str(folder))
    logits = []
    for stop in STOPS:
        generator = genai.Generator(model, genai.GeneratorParams(model))
        generator.append_tokens(IDS[:stop].astype(np.int32))
        logits.append(np.array(generator.get_logits()).reshape(-1))
    return np.stack(logits)


@pytest.mark.parametrize(
    ("name", "precision"), [*itertools.product(["llama3", "mistral", "qwen3", "phi3"], ["fp32"]), ("llama", "int4")]
)
def test_a_built_folder_gives_the_logits_of_genai(name, precision, tmp_path, monkeypatch):
    config = CONFIGS[name] | {"mlp_bias": False}
    kind = transformers.AutoConfig.for_model(config["model_type"]).__class__.__name__.replace("Config", "ForCausalLM")
    source = write_checkpoint(tmp_path / "source", config | {"architectures": [kind]})
    built = tmp_path / "built"
    paths = ["-i", str(source), "-o", str(built), "-c", str(tmp_path / "scratch")]
    monkeypatch.setattr(sys, "argv", ["", *paths, "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"])
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    model = tilewright_llm.load(built, threads=2)
    np.testing.assert_allclose(logits_of(model), of_genai(built), atol=1e-3 if precision == "fp32" else 0.15)
    assert model.generate("hello", max_tokens=1).finish_reason is None
