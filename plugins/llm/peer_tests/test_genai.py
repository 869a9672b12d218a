"""Folders that onnxruntime-genai's builder writes, against transformers and against its own engine."""

import runpy
import sys

import numpy as np
import onnxruntime_genai as genai
import pytest
import transformers
from peer_logits import STORED
from seeded_models import CONFIGS, IDS, STOPS, logits_of, write_checkpoint

import tilewright_llm


def of_genai(folder):
    model = genai.Model(str(folder))
    logits = []
    for stop in STOPS:
        generator = genai.Generator(model, genai.GeneratorParams(model))
        generator.append_tokens(IDS[:stop].astype(np.int32))
        logits.append(np.array(generator.get_logits()).reshape(-1))
    return np.stack(logits)


@pytest.mark.parametrize(
    ("name", "precision"), [("llama3", "fp32"), ("llama", "fp32"), ("phi3", "fp32"), ("qwen3", "int4")]
)
def test_a_built_folder_gives_the_logits_of_its_peer(name, precision, tmp_path, monkeypatch):
    config = CONFIGS[name]
    kind = transformers.AutoConfig.for_model(config["model_type"]).__class__.__name__.replace("Config", "ForCausalLM")
    source = write_checkpoint(tmp_path / "source", config | {"architectures": [kind]})
    built = tmp_path / "built"
    paths = ["-i", str(source), "-o", str(built), "-c", str(tmp_path / "scratch")]
    monkeypatch.setattr(sys, "argv", ["", *paths, "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"])
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    model = tilewright_llm.load(built, threads=2, cache_dtype="float32")
    if precision == "fp32":
        np.testing.assert_allclose(logits_of(model), np.load(STORED)[f"transformers.{name}"], atol=1e-3)
    else:  # An activation that rounds to the other side shows in the logits.
        np.testing.assert_allclose(logits_of(model), of_genai(built), atol=0.15)
    messages = [{"role": "user", "content": "in the"}]
    want = transformers.AutoTokenizer.from_pretrained(built).apply_chat_template(messages, add_generation_prompt=True)
    assert model.tokenizer.encode_chat(messages) == want["input_ids"]
