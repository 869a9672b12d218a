"""Rank sentences by how alike they are to the first, with MiniLM from the Hugging Face hub.

Usage: similarity.py [QUERY SENTENCE...]      Needs: pip install huggingface_hub "tokenizers>=1"
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer

import tilewright as tw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I make my neural network run faster?",
    "The soup needs another pinch of salt.",
    "Compiling a model can cut its inference time.",
    "Our train was late again this morning.",
    "Deep learning is built on matrix multiplication.",
]


class Embedder:
    """The model is compiled once, and then takes any number of sentences of any length."""

    def __init__(self) -> None:
        self.model = tw.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()

    def __call__(self, sentences: Sequence[str]) -> NDArray[Any]:
        """A unit vector per sentence: the direction of the sum of its tokens' states."""
        tokens = self.tokenizer.encode_batch(list(sentences), padding=Padding())  # To the longest sentence.
        ids, mask = np.array([each.ids for each in tokens]), np.array([each.attention_mask for each in tokens])
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (self.model.run(feeds)["last_hidden_state"] * mask[..., None]).sum(1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def main() -> None:
    query, *others = sys.argv[1:] or SENTENCES
    vectors = Embedder()([query, *others])
    print(query)
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], others, strict=True), reverse=True):
        print(f"{similarity:7.3f}  {sentence}")


if __name__ == "__main__":
    main()
