"""Measure what `precision="int8"` does to a real task: ranking sentences by MiniLM's similarities.

The sentences are from the language reference that comes with Python. They share one subject, so their similarities lie
close together and are hard to keep in order. Each variant is compared with ONNX Runtime on the float32 file.
"""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import tables
import tilewright as tw
from tilewright.tools.inspection.peers import open_onnxruntime

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 16
THREADS = 2

Runner = Callable[[Mapping[str, Any]], Sequence[Any]]


def sentences(count: int) -> list[str]:
    """A seeded sample of those that are plain prose."""
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;'-]{40,200}\.", text)))
    return [found[n] for n in np.random.default_rng(0).permutation(len(found))[:count]]


def similarities(run: Runner, batches: Sequence[Mapping[str, Any]]) -> Any:
    """The cosine between each two sentences' sums of token states."""
    sums = np.concatenate([(run(feeds)[0] * feeds["attention_mask"][..., None]).sum(1) for feeds in batches])
    units = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return units @ units.T


def tokenised(texts: Sequence[str]) -> list[dict[str, Any]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    batches = []
    for start in range(0, len(texts), BATCH):
        rows = tokenizer.encode_batch(list(texts[start : start + BATCH]), padding=Padding())
        ids = np.array([row.ids for row in rows])
        mask = np.array([row.attention_mask for row in rows])
        batches.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    return batches


def agreement(found: Any, wanted: Any) -> list[str]:
    """Spearman's correlation over all pairs, how often the nearest sentence is the same, and the largest change."""
    pairs = np.triu_indices(len(wanted), 1)
    correlation = np.corrcoef([each[pairs].argsort().argsort() for each in (found, wanted)])[0, 1]
    nearest = [(each - 2 * np.eye(len(each))).argmax(1) for each in (found, wanted)]
    return [f"{correlation:.4f}", f"{np.mean(nearest[0] == nearest[1]):.1%}", f"{np.abs(found - wanted).max():.3f}"]


def in_int8(path: str, target: str) -> Runner:
    model = tw.compile(path, target, threads=THREADS, precision="int8")
    return lambda feeds: list(model.run(feeds).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=400)
    parser.add_argument("--targets", nargs="+", default=["cpu"])
    tables.add_options(parser)
    args = parser.parse_args()
    batches = tokenised(sentences(args.sentences))
    original, quantised = (hf_hub_download(REPOSITORY, f"onnx/{name}.onnx") for name in ("model", "model_quantized"))
    wanted = similarities(open_onnxruntime(original, THREADS, {}), batches)
    variants = {f'`precision="int8"` on `{target}`': in_int8(original, target) for target in args.targets}
    variants["The published int8 file, on ONNX Runtime"] = open_onnxruntime(quantised, THREADS, {})
    table = tables.Table("MiniLM", "Rank correlation", "Same nearest sentence", "Largest change")
    for title, run in variants.items():
        table.add(title, *agreement(similarities(run, batches), wanted))
    print(f"{len(wanted)} sentences\n\n{table}")
    tables.record(table, args, packages=["onnxruntime"])


if __name__ == "__main__":
    main()
