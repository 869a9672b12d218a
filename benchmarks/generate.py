"""Race ONNX Runtime at greedy decoding with a key-value cache, on GPT-2 from published/exporters/pytorch.py.

Each engine gets one session, and they take turns at whole texts; a time is the median. The tokens must be the same, and
the error is the worst relative L2 distance of any output at any step.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import tables
import tilewright as tw
from race import distance

PROMPT = [464, 717, 1517, 326, 257, 17050, 857, 318]
"""GPT-2's tokens for "The first thing that a compiler does is"."""
REST_S = 0.3
"""Lets the other engine's threads stop spinning."""


def steps(session: Any, count: int) -> Iterator[list[Any]]:
    """The outputs at each step: the logits, and then the cache."""
    cached = session.get_inputs()[3:]
    ids = np.array([PROMPT])
    past = [np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in cached]
    for total in range(len(PROMPT), len(PROMPT) + count):
        positions = np.arange(total - ids.shape[1], total)[None]
        feeds = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), "position_ids": positions}
        logits, *past = session.run(None, feeds | {x.name: part for x, part in zip(cached, past, strict=True)})
        yield [logits, *past]
        ids = logits[:, -1:].argmax(-1)


def seconds(session: Any, count: int) -> float:
    time.sleep(REST_S)
    start = time.perf_counter()
    for _ in steps(session, count):
        pass
    return time.perf_counter() - start


def race(table: tables.Table, path: Path, args: argparse.Namespace) -> bool:
    """Add a model's row to the table, and return whether both engines gave the same text."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    sessions = [engine.InferenceSession(str(path), options) for engine in (tw, onnxruntime)]
    pairs = list(zip(*(steps(session, args.tokens) for session in sessions), strict=True))
    error = max(distance([x], [y]) for got, want in pairs for x, y in zip(got, want, strict=True))
    is_same = all(got[0][0, -1].argmax() == want[0][0, -1].argmax() for got, want in pairs)
    rounds = [[seconds(session, args.tokens) for session in sessions] for _ in range(args.rounds)]
    ours, theirs = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    times = [tables.figure(ours), tables.figure(theirs), tables.speed(theirs / ours)]
    table.add(f"{path.stem}, {args.tokens} new tokens", *times, tables.error(error))
    table.show()
    return is_same and error <= 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    tables.add_options(parser)
    args = parser.parse_args()
    table = tables.Table("Model", "tilewright, ms", "ONNX Runtime", "Speed", "Error")
    if differing := [path.stem for path in args.models if not race(table, path, args)]:
        sys.exit(f"the engines gave different tokens or outputs for {', '.join(differing)}")
    tables.record(table, args, threads=args.threads, packages=["onnxruntime"])


if __name__ == "__main__":
    main()
