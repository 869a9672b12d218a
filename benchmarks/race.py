"""Race tilewright against ONNX Runtime and OpenVINO on the same files, feeds and threads.

Each engine runs in a process of its own, in alternating rounds, on two feeds in turn; its time
is the best round's median. Speed is the faster peer's time over ours. In every round, all
outputs of the first and the last two calls are checked against ONNX Runtime's. 'First result'
runs from importing the engine to its first output: cold in the first round (an empty compile
cache), cached after it. Race an installed, byte-compiled package.

A quantised model is named NAME_int8.onnx. Its outputs are checked against an untimed run of ONNX
Runtime with exact sums, which by default saturate on an x86 without VNNI. If NAME.onnx lies beside
it, each engine's distance from that model's outputs is reported too.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

START_SLACK_S = 0.1
QUANTISED = "_int8"

Feeds = dict[str, Any]
Figures = dict[str, float]


def feeds(path: Path, seq: int = 128, batch: int = 1, seed: int = 0) -> Feeds:
    """Seeded inputs; an open first axis is the batch, any other the sequence."""
    import onnx

    rng, graph = np.random.default_rng(seed), onnx.load(path, load_external_data=False).graph
    weights, out = {i.name for i in graph.initializer}, {}
    for i in graph.input:
        if i.name in weights:
            continue
        shape = [d.dim_value or (batch if k == 0 else seq) for k, d in enumerate(i.type.tensor_type.shape.dim)]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(i.type.tensor_type.elem_type)
        value: Any
        if i.name == "input_ids":
            value = rng.integers(1000, 20000, shape)
        elif "mask" in i.name:
            value = np.broadcast_to(np.arange(shape[-1]) < shape[-1] - shape[-1] // 6, shape)
        else:
            value = rng.standard_normal(shape) if dtype.kind == "f" else np.zeros(shape)
        out[i.name] = np.ascontiguousarray(value, dtype)
    return out


def open_engine(engine: str, path: str, threads: int) -> Callable[[Feeds], list[Any]]:
    """Return a function from feeds to the list of outputs."""
    if engine != "tw":
        from tilewright.tools.inspection import peers

        return (peers.open_onnxruntime if engine == "ort" else peers.open_openvino)(path, threads, {})
    import tilewright as tw

    model = tw.compile(path, target="cpu", threads=threads)
    return lambda x: list(model.run(x).values())


def measure(engine: str, path: str, threads: str, scratch: str) -> None:
    """One round of one engine; runs in the child process."""
    pair = pickle.loads(Path(scratch, "feeds").read_bytes())
    start = time.perf_counter()
    run = open_engine(engine, path, int(threads))
    outputs = run(pair[0])
    first = time.perf_counter() - start
    times: list[float] = []
    last: list[list[Any]] = [[], []]
    end = time.perf_counter() + 1.0
    while len(times) < 5 or time.perf_counter() < end:
        turn, start = len(times) % 2, time.perf_counter()
        last[turn] = run(pair[turn])
        times.append(time.perf_counter() - start)
    peak_kb = next(
        int(line.split()[1])
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith(("VmHWM", "VmRSS"))
    )
    result = {
        "ms": 1e3 * statistics.median(times),
        "first": first,
        "mb": peak_kb / 1024,
        "outputs": [*outputs, *last[0], *last[1]],
    }
    Path(scratch, "result").write_bytes(pickle.dumps(result))


def distance(got: Sequence[Any], want: Sequence[Any]) -> float:
    """The worst relative L2 error; infinite for a NaN or another count, shape or dtype."""
    if [(y.shape, y.dtype) for y in got] != [(y.shape, y.dtype) for y in want]:
        return np.inf
    errors = [np.linalg.norm(y.astype(float) - w) / (np.linalg.norm(w) or 1) for y, w in zip(got, want, strict=True)]
    return np.inf if np.isnan(errors).any() else float(max(errors))


def with_exact_sums(path: Path, pair: Sequence[Feeds]) -> list[Any]:
    """What ONNX Runtime makes of the three calls that a round keeps."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [y for turn in (0, 0, 1) for y in session.run(None, pair[turn])]


def race(path: Path, engines: Sequence[str], args: argparse.Namespace, scratch: Path) -> dict[str, Figures]:
    pair = [feeds(path, args.seq, args.batch, seed) for seed in (0, 1)]
    (scratch / "feeds").write_bytes(pickle.dumps(pair))
    env = {**os.environ, "TILEWRIGHT_CACHE_DIR": str(scratch / "cache")}
    rounds: dict[str, list[Any]] = {engine: [] for engine in engines}
    for _ in range(args.rounds):
        for engine in engines:
            child = [sys.executable, __file__, "--child", engine, str(path), str(args.threads), str(scratch)]
            done = subprocess.run(child, capture_output=True, text=True, env=env)
            if done.returncode:
                sys.exit(f"{path.stem}: {engine} failed: {(done.stderr.strip().splitlines() or ['no message'])[-1]}")
            rounds[engine].append(pickle.loads((scratch / "result").read_bytes()))
            (scratch / "result").unlink()
    is_quantised = path.stem.endswith(QUANTISED)
    want = with_exact_sums(path, pair) if is_quantised else rounds["ort"][0]["outputs"]
    figures = {
        engine: {
            "ms": min(r["ms"] for r in seen),
            "cold": seen[0]["first"],
            "cached": min(r["first"] for r in seen[1:]),
            "mb": max(r["mb"] for r in seen),
            "error": max(float(distance(r["outputs"], want)) for r in seen),
        }
        for engine, seen in rounds.items()
    }
    if is_quantised and (original := path.with_stem(path.stem.removesuffix(QUANTISED))).exists():
        want = with_exact_sums(original, pair)
        for engine, seen in rounds.items():
            figures[engine]["from float"] = max(distance(r["outputs"], want) for r in seen)
    return figures


def shortfalls(name: str, ours: Figures, ort: Figures, ov: Figures, args: argparse.Namespace) -> Iterator[str]:
    if ours["error"] > (args.int8_tolerance if name.endswith(QUANTISED) else args.tolerance):
        yield f"wrong by {ours['error']:.0e}"
    if "from float" in ours and ours["from float"] > args.from_float * ort["from float"]:
        yield f"{ours['from float'] / ort['from float']:.2f}x as far from the float model as ort"
    if args.cold and ours["cold"] > args.cold * ov["cached"]:
        yield f"cold start {ours['cold'] / ov['cached']:.1f}x ov"
    if args.cached and ours["cached"] > args.cached * ort["cached"] + START_SLACK_S:
        yield f"cached start {ours['cached'] / ort['cached']:.1f}x ort"
    if args.memory and ours["mb"] > ort["mb"] + args.memory:
        yield f"{ours['mb'] - ort['mb']:.0f} MB over ort"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 10))
    parser.add_argument("--seq", type=int, default=128, help="size of open axes after the first")
    parser.add_argument("--batch", type=int, default=1, help="size of an open first axis")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="relative L2 error allowed")
    parser.add_argument("--int8-tolerance", type=float, default=0.3, help="the same, where rounding sets engines apart")
    parser.add_argument("--from-float", type=float, default=1.1, help="most distance, as a multiple of ONNX Runtime's")
    parser.add_argument("--need", type=float, default=0, help="least speed on each model")
    parser.add_argument("--need-mean", type=float, default=0, help="least geometric mean speed")
    parser.add_argument("--cold", type=float, help="most cold first result, as a multiple of OpenVINO's")
    parser.add_argument(
        "--cached",
        type=float,
        help=f"most cached first result, as a multiple of ONNX Runtime's, plus {START_SLACK_S} s",
    )
    parser.add_argument("--memory", type=float, help="most peak MB above ONNX Runtime's")
    args = parser.parse_args()
    engines = ["ort", "ov"] if args.peers_only else ["ort", "ov", "tw"]
    speeds, faults = {}, []
    for path in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            results = race(path, engines, args, Path(scratch))
        for engine, r in results.items():
            start = f"first result {r['cold']:.2f} s cold, {r['cached']:.2f} s cached"
            rest = f"{r['mb']:.0f} MB   error {r['error']:.0e}"
            rest += f"   {r['from float']:.3f} from float" if "from float" in r else ""
            print(f"{path.stem:18}{engine:4}{r['ms']:9.2f} ms   {start}   {rest}", flush=True)
        if not args.peers_only:
            ort, ov, ours = results.values()
            speeds[path.stem] = min(ort["ms"], ov["ms"]) / ours["ms"]
            faults += [f"{path.stem} {fault}" for fault in shortfalls(path.stem, ours, ort, ov, args)]
    if speeds:
        mean = statistics.geometric_mean(speeds.values())
        print(
            f"speed over the faster peer: mean {mean:.2f}x;",
            ", ".join([*(f"{n} {s:.2f}x" for n, s in speeds.items()), *faults]),
        )
        sys.exit(bool(faults) or mean < args.need_mean or min(speeds.values()) < args.need)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        measure(*sys.argv[2:])
    else:
        main()
