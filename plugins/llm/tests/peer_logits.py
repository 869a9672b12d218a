"""Runs transformers and llama.cpp on the seeded models. As a script, it stores their logits in peer_logits.npz.

The file holds only outputs: each peer's logits for `IDS`, after the lengths in `STOPS`. Write it again whenever
seeded_models.py changes a model, in an environment with torch, transformers, llama-cpp-python, gguf and safetensors:

    python plugins/llm/tests/peer_logits.py

The tests that read it need no peer, and those in peer_tests check that transformers' part is current.
"""

import tempfile
from pathlib import Path

import numpy as np
from seeded_models import CONFIGS, IDS, IN_GGUF, STOPS, write_checkpoint, write_gguf

STORED = Path(__file__).with_suffix(".npz")


def of_transformers(folder):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return np.stack([model(torch.tensor(IDS[None, :stop])).logits[0, -1].numpy() for stop in STOPS])


def of_llama_cpp(file):
    """It chooses between Phi-3's two sets of rotary frequencies by the context's capacity, which here is long."""
    import llama_cpp

    model = llama_cpp.Llama(str(file), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    model.eval(IDS.tolist())
    return np.array(model.scores[np.array(STOPS) - 1])


def main():
    logits = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, config in CONFIGS.items():
            logits[f"transformers.{name}"] = of_transformers(write_checkpoint(Path(scratch, name), config))
        for name in IN_GGUF:
            logits[f"llama.cpp.{name}"] = of_llama_cpp(write_gguf(Path(scratch, f"{name}.gguf"), CONFIGS[name]))[-2:]
    np.savez_compressed(STORED, **logits)


if __name__ == "__main__":
    main()
