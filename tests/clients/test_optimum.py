"""Optimum, and sentence-transformers, whose ONNX backend is built on it."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import ORTModelForFeatureExtraction, ORTModelForSeq2SeqLM
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """A folder with T5 as Optimum exports it: an encoder, and a decoder for steps both with and without a cache."""
    names = ("model.safetensors", "tokenizer.json", "tokenizer_config.json", "generation_config.json", "config.json")
    paths = [hf_hub_download("google-t5/t5-small", name) for name in names]
    folder = tmp_path_factory.mktemp("t5")
    main_export(str(Path(paths[0]).parent), folder, task="text2text-generation-with-past", do_validation=False)
    return folder


def test_sentence_transformers(on_both, minilm, texts):
    def encode():
        return SentenceTransformer(str(minilm), backend="onnx", local_files_only=True).encode(texts, batch_size=2)

    np.testing.assert_allclose(*on_both(encode, "model.onnx"), atol=1e-4)


@pytest.mark.parametrize("use_io_binding", [False, True])
def test_feature_extraction(on_both, minilm, texts, use_io_binding):
    inputs = AutoTokenizer.from_pretrained(minilm)(texts, padding=True, return_tensors="pt")

    def extract():
        model = ORTModelForFeatureExtraction.from_pretrained(minilm, subfolder="onnx", use_io_binding=use_io_binding)
        return model.to("cpu")(**inputs).last_hidden_state

    np.testing.assert_allclose(*on_both(extract, "model.onnx"), atol=1e-4)


@pytest.mark.parametrize(("use_io_binding", "beams"), [(False, 1), (True, 1), (True, 3)])
def test_generate_with_a_merged_decoder(on_both, t5, use_io_binding, beams):
    tokenizer = AutoTokenizer.from_pretrained(t5)
    prompts = [f"translate English to German: {text}" for text in ("The house is wonderful.", "Thank you.")]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")

    def translate():
        model = ORTModelForSeq2SeqLM.from_pretrained(t5, use_merged=True, use_io_binding=use_io_binding)
        tokens = model.generate(**inputs, max_new_tokens=12, num_beams=beams)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    got, want = on_both(translate, "encoder_model.onnx", "decoder_model_merged.onnx")
    assert got == want
    assert got[0] == "Das Haus ist wunderbar."
