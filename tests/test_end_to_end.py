"""Whole networks against ONNX Runtime. MiniLM comes from the Hugging Face hub."""

import runpy

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import tilewright as tw
from support import ROOT, distance, random_array, run_onnxruntime, run_python, tokens


def test_resnet18(cpu, rng):
    model, feeds = (
        runpy.run_path(ROOT / "examples/resnet18.py")["resnet18"](),
        {"image": random_array(rng, (1, 3, 224, 224))},
    )
    assert distance(tw.compile(model, cpu).run(feeds)["logits"], run_onnxruntime(model, feeds)[0]) < 1e-5


def test_minilm_at_any_size_from_one_compile(target, rng):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model, session = tw.compile(path, target), onnxruntime.InferenceSession(path)
    good = tokens(rng, 2, 5)
    for feeds, message in [
        ({**good, "input_ids": good["input_ids"] + 30522}, "an index in 'input_ids' is out of range .* size is 30522"),
        (tokens(rng, 1, 513), r"sequence_length can be at most 512 \(sequence_length = 513 from axis 1 of 'input_ids'"),
        (
            {**good, "attention_mask": np.ones((2, 6), int)},
            "5 from axis 1 of 'input_ids', .* 6 from axis 1 of 'attention_mask'",
        ),
    ]:
        with pytest.raises(tw.Error, match=message):
            model.run(feeds)
    for batch, length in [(1, 1), (3, 7), (2, 67), *([(1, 512)] if target == "cpu" else [])]:
        feeds = tokens(rng, batch, length)
        assert distance(model.run(feeds)["last_hidden_state"], session.run(None, feeds)[0]) < 1e-5


def test_the_similarity_example_ranks_by_meaning():
    lines = run_python((ROOT / "examples/similarity.py").read_text()).splitlines()
    assert {line.split()[1] for line in lines[1:3]} == {"Compiling", "Deep"}
