"""SmolLM2-135M-Instruct, by its name on the Hugging Face hub, against transformers."""

import re
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers

import tilewright_llm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def peer():
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(NAME)


def test_a_greedy_conversation_is_that_of_transformers(peer):
    model, tokenizer = peer
    context = tilewright_llm.load(NAME, threads=2, cache_dtype="float32").context()
    messages = []
    for question in ("Name the capital of Côte d'Ivoire 🙂", "And that of 日本, in 2024?"):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        want = model.generate(**prompt, do_sample=False, max_new_tokens=16)[0, prompt["input_ids"].shape[1] :]
        reply = context.generate(question, temperature=0, max_tokens=16)
        assert reply.read() == tokenizer.decode(want, skip_special_tokens=True)
        assert reply.tokens == want.tolist()
        messages.append({"role": "assistant", "content": reply.text})
    assert reply.prompt_tokens < prompt["input_ids"].shape[1] / 2


@pytest.mark.parametrize(("bits", "most"), [(8, 0.01), (4, 0.26)])
def test_quantising_it_keeps_its_predictions(peer, bits, most):
    """At 4 bits, the bound is the KL divergence of llama.cpp's Q4_0."""
    model, tokenizer = peer
    ids = tokenizer(topics["compound"][:3000])["input_ids"][:384]
    with torch.no_grad():
        want = model(torch.tensor([ids])).logits[0, 127:].log_softmax(-1)
    context = tilewright_llm.load(NAME, threads=2, bits=bits).context()
    got = torch.tensor(np.stack([context.feed(ids[:128]), *(context.feed([token]) for token in ids[128:])]))
    assert (want.exp() * (want - got.log_softmax(-1))).sum(-1).mean() < most


def test_one_command_gives_an_answer():
    command = [sys.executable, "-m", "tilewright", "chat", NAME, "--bits", "8", "--temperature", "0"]
    done = subprocess.run(command, input="What is the capital of France?\n", capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout
    assert re.search(r"\d tokens/s", done.stderr)
