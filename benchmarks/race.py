"""Race tilewright against ONNX Runtime and OpenVINO on the same files, feeds and threads.

Each engine runs in a process of its own, in alternating rounds, on two feeds in turn; its time
is the best round's median. Speed is the faster peer's time over ours. In every round, all
outputs of the first and the last two calls are checked against ONNX Runtime's. 'First result'
runs from importing the engine to its first output: cold in the first round (an empty compile
cache), cached after it. Race an installed, byte-compiled package.

A quantised model is named NAME_int8.onnx. Its outputs are checked against an untimed run of ONNX
Runtime with exact sums, which by default saturate on an x86 without VNNI. If NAME.onnx lies beside
it, each engine's distance from that model's outputs is reported too. The same goes for a float16
model, which is named NAME_fp16.onnx.

`--precision int8` is for tilewright alone. The peers run the same float file, and the error is from
its outputs. If NAME_int8.onnx lies beside it, they are timed on that too.

`--baseline PYTHON` adds another version of tilewright as a fourth engine, to show what a change did
to the speed. PYTHON is the interpreter of an environment in which that version is installed.
"""

import argparse
import itertools
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tables

START_SLACK_S = 0.1
INT8 = "_int8"
FLOAT16 = "_fp16"
PEERS = ("onnxruntime", "openvino")
PEERS_IN_INT8 = ("ort8", "ov8")

Feeds = dict[str, Any]
Figures = dict[str, float]
Results = dict[str, Figures]
"""The figures of each engine on one model. The engines are "ort", "ov", "tw" and "base".
The peers on the model's quantised file are "ort8" and "ov8"."""


def feeds(path: Path, seq: int = 128, batch: int = 1, seed: int = 0) -> Feeds:
    """Seeded inputs; an open first axis is the batch, any other the sequence."""
    import onnx

    rng = np.random.default_rng(seed)
    graph = onnx.load(path, load_external_data=False).graph
    weights = {i.name for i in graph.initializer}
    out = {}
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


def quantised_file(path: Path) -> Path:
    return path.with_stem(path.stem + INT8)


def open_engine(engine: str, path: str, threads: int, precision: str) -> Callable[[Feeds], list[Any]]:
    """Return a function from feeds to the list of outputs."""
    if engine in PEERS_IN_INT8:
        return open_engine(engine.removesuffix("8"), str(quantised_file(Path(path))), threads, precision)
    if engine in ("ort", "ov"):
        from tilewright.tools.inspection import peers

        return (peers.open_onnxruntime if engine == "ort" else peers.open_openvino)(path, threads, {})
    import tilewright as tw

    model = tw.compile(path, target="cpu", threads=threads, precision=precision)
    return lambda x: list(model.run(x).values())


def measure(engine: str, path: str, threads: str, precision: str, scratch: str) -> None:
    """One round of one engine; runs in the child process."""
    pair = pickle.loads(Path(scratch, "feeds").read_bytes())
    start = time.perf_counter()
    run = open_engine(engine, path, int(threads), precision)
    outputs = run(pair[0])
    first = time.perf_counter() - start
    times: list[float] = []
    last: list[list[Any]] = [[], []]
    end = time.perf_counter() + 1.0
    while len(times) < 5 or time.perf_counter() < end:
        which = len(times) % 2
        start = time.perf_counter()
        last[which] = run(pair[which])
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
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [y for which in (0, 0, 1) for y in session.run(None, pair[which])]


def run_round(engine: str, path: Path, args: argparse.Namespace, scratch: Path) -> Any:
    """Run `measure` in a new process, and return what it found."""
    environment = {**os.environ, "TILEWRIGHT_CACHE_DIR": str(scratch / f"cache-{engine}")}
    python = sys.executable
    if engine == "base":
        python = args.baseline
        environment.pop("PYTHONPATH", None)  # It could lead the other interpreter to this checkout.
    command = [python, __file__, "--child", engine, str(path), str(args.threads), args.precision, str(scratch)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{path.stem}: {engine} failed: {(done.stderr.strip().splitlines() or ['no message'])[-1]}")
    result = pickle.loads((scratch / "result").read_bytes())
    (scratch / "result").unlink()
    return result


def race(path: Path, pair: Sequence[Feeds], engines: Sequence[str], args: argparse.Namespace, scratch: Path) -> Results:
    (scratch / "feeds").write_bytes(pickle.dumps(pair))
    rounds: dict[str, list[Any]] = {engine: [] for engine in engines}
    for _ in range(args.rounds):
        for engine in engines:
            rounds[engine].append(run_round(engine, path, args, scratch))
    want = with_exact_sums(path, pair) if path.stem.endswith(INT8) else rounds["ort"][0]["outputs"]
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
    original = path.with_stem(path.stem.removesuffix(INT8).removesuffix(FLOAT16))
    if original != path and original.exists():
        want = with_exact_sums(original, pair)
        for engine, seen in rounds.items():
            figures[engine]["from float"] = max(distance(r["outputs"], want) for r in seen)
    return figures


def is_wrong(path: Path, ours: Figures, args: argparse.Namespace) -> bool:
    tolerances = {INT8: args.int8_tolerance, FLOAT16: args.fp16_tolerance}
    tolerance = next((value for suffix, value in tolerances.items() if path.stem.endswith(suffix)), args.tolerance)
    return bool(ours["error"] > tolerance)


def shortfalls(path: Path, results: Results, args: argparse.Namespace) -> Iterator[str]:
    """Each limit from the command line that tilewright misses on this model."""
    ours, ort, ov = (results[engine] for engine in ("tw", "ort", "ov"))
    if is_wrong(path, ours, args):
        yield f"wrong by {ours['error']:.0e}"
    if path.stem.endswith(INT8) and "from float" in ours and ours["from float"] > args.from_float * ort["from float"]:
        yield f"{ours['from float'] / ort['from float']:.2f}x as far from the float model as ort"
    if args.cold and ours["cold"] > args.cold * ov["cached"]:
        yield f"cold start {ours['cold'] / ov['cached']:.1f}x ov"
    if args.cached and ours["cached"] > args.cached * ort["cached"] + START_SLACK_S:
        yield f"cached start {ours['cached'] / ort['cached']:.1f}x ort"
    if args.memory and ours["mb"] > ort["mb"] + args.memory:
        yield f"{ours['mb'] - ort['mb']:.0f} MB over ort"


def speed_of(results: Results) -> float:
    """The faster peer's time over ours."""
    return min(results["ort"]["ms"], results["ov"]["ms"]) / results["tw"]["ms"]


def speed_table(races: dict[str, Results]) -> tables.Table:
    has_narrow_models = any("from float" in results["tw"] for results in races.values())
    last_column = ["From float32: ours, ONNX Runtime's"] if has_narrow_models else []
    table = tables.Table("Model", "tilewright, ms", "ONNX Runtime", "OpenVINO", "Speed", "Error", *last_column)
    for label, results in races.items():
        cells = [tables.figure(results[engine]["ms"]) for engine in ("tw", "ort", "ov")]
        cells += [tables.speed(speed_of(results)), tables.error(results["tw"]["error"])]
        if has_narrow_models:
            distances = [results[engine]["from float"] for engine in ("tw", "ort") if "from float" in results[engine]]
            cells.append(", ".join(f"{value:.3f}" for value in distances))
        table.add(label, *cells)
    if len(races) > 1:
        mean = statistics.geometric_mean(map(speed_of, races.values()))
        table.add("Geometric mean", "", "", "", tables.speed(mean), "", *[""] * len(last_column))
    return table


def int8_table(races: dict[str, Results]) -> tables.Table:
    """Our int8 from the float file, beside the faster peer on that file and on the quantised one."""
    in_int8 = ["Faster peer in int8, ms", "Speed over that", "Its error"]
    table = tables.Table("Model", "tilewright, ms", "Faster peer in float32, ms", "Speed", "Error", *in_int8)
    for label, results in races.items():
        ours = results["tw"]
        cells = [tables.figure(ours["ms"]), tables.figure(min(results["ort"]["ms"], results["ov"]["ms"]))]
        cells += [tables.speed(speed_of(results)), f"{ours['error']:.3f}"]
        if quantised := [results[engine] for engine in PEERS_IN_INT8 if engine in results]:
            peer = min(quantised, key=lambda figures: figures["ms"])
            cells += [tables.figure(peer["ms"]), tables.speed(peer["ms"] / ours["ms"]), f"{peer['error']:.3f}"]
        table.add(label, *cells, *[""] * (0 if quantised else len(in_int8)))
    mean = statistics.geometric_mean(map(speed_of, races.values()))
    table.add("Geometric mean", "", "", tables.speed(mean), "", *[""] * len(in_int8))
    return table


def start_up_table(races: dict[str, Results]) -> tables.Table:
    times = ["Empty cache, s", "Warm cache, s", "ONNX Runtime, s", "OpenVINO, s"]
    table = tables.Table("Model", *times, "Peak memory, MB", "ONNX Runtime's, MB")
    for label, results in races.items():
        seconds = [results["tw"]["cold"], *(results[engine]["cached"] for engine in ("tw", "ort", "ov"))]
        megabytes = [results[engine]["mb"] for engine in ("tw", "ort")]
        table.add(label, *(f"{value:.2f}" for value in seconds), *(f"{value:.0f}" for value in megabytes))
    return table


def baseline_table(races: dict[str, Results]) -> tables.Table:
    """This version beside the baseline. Each pair of figures has this version's first."""
    table = tables.Table("Model", "Speed over the baseline", "Run, ms", "Empty cache, s", "Warm cache, s", "Memory, MB")
    speeds = {label: results["base"]["ms"] / results["tw"]["ms"] for label, results in races.items()}
    for label, results in races.items():
        pairs = [(results["tw"][key], results["base"][key]) for key in ("ms", "cold", "cached", "mb")]
        table.add(label, tables.speed(speeds[label]), *(" and ".join(map(tables.figure, pair)) for pair in pairs))
    table.add("Geometric mean", tables.speed(statistics.geometric_mean(speeds.values())), "", "", "", "")
    return table


def batch_and_length(text: str) -> tuple[int, int]:
    batch, length = map(int, text.split("x"))
    return batch, length


def label_of(path: Path, inputs: Feeds, batch: int, length: int) -> str:
    """The model's name, with the sizes that it was raced at if its file leaves them open."""
    at_other_sizes = feeds(path, length + 1, batch + 1)
    is_fixed = all(value.shape == at_other_sizes[name].shape for name, value in inputs.items())
    return path.stem if is_fixed else f"{path.stem}, {batch} {tables.TIMES} {length}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument("--baseline", metavar="PYTHON", help="an interpreter that has another version of tilewright")
    parser.add_argument("--precision", choices=("float32", "int8"), default="float32", help="tilewright's alone")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 10))
    parser.add_argument("--seq", type=int, default=128, help="size of open axes after the first")
    parser.add_argument("--batch", type=int, default=1, help="size of an open first axis")
    parser.add_argument(
        "--sizes", nargs="+", type=batch_and_length, metavar="BATCHxSEQ", help="race at each of these, such as 8x128"
    )
    parser.add_argument("--tolerance", type=float, default=1e-4, help="relative L2 error allowed")
    parser.add_argument("--int8-tolerance", type=float, default=0.3, help="the same, where rounding sets engines apart")
    parser.add_argument("--fp16-tolerance", type=float, default=0.01, help="the same, for a float16 model")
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
    tables.add_options(parser)
    args = parser.parse_args()
    if args.peers_only and (args.record or args.baseline):
        parser.error("--peers-only leaves tilewright out, so it cannot go with --record or --baseline")
    if args.baseline and not shutil.which(args.baseline):
        parser.error(f"--baseline needs a Python interpreter, such as old/.venv/bin/python, not '{args.baseline}'")
    return args


def print_engines(label: str, results: Results) -> None:
    for engine, r in results.items():
        start = f"first result {r['cold']:.2f} s cold, {r['cached']:.2f} s cached"
        rest = f"{r['mb']:.0f} MB   error {r['error']:.0e}"
        rest += f"   {r['from float']:.3f} from float" if "from float" in r else ""
        print(f"{label:24}{engine:5}{r['ms']:9.2f} ms   {start}   {rest}", flush=True)


def main() -> None:
    args = parse_arguments()
    engines = ["ort", "ov"] if args.peers_only else ["ort", "ov", "tw"]
    if args.baseline:
        engines.append("base")
    races: dict[str, Results] = {}
    faults: list[str] = []
    is_any_wrong = False
    for path, (batch, length) in itertools.product(args.models, args.sizes or [(args.batch, args.seq)]):
        pair = [feeds(path, length, batch, seed) for seed in (0, 1)]
        label = label_of(path, pair[0], batch, length)
        with tempfile.TemporaryDirectory() as scratch:
            has_int8_peers = args.precision == "int8" and quantised_file(path).exists()
            races[label] = race(path, pair, [*engines, *PEERS_IN_INT8 * has_int8_peers], args, Path(scratch))
        print_engines(label, races[label])
        if not args.peers_only:
            faults += [f"{label}: {fault}" for fault in shortfalls(path, races[label], args)]
            is_any_wrong |= is_wrong(path, races[label]["tw"], args)
    if args.peers_only:
        return
    table = int8_table(races) if args.precision == "int8" else speed_table(races)
    print(f"\n{table}\n")
    if args.baseline:
        print(f"{baseline_table(races)}\n")
    if not is_any_wrong:  # The speed of a wrong result is no figure to publish.
        tables.record(table, args, threads=args.threads, packages=PEERS)
        tables.record(start_up_table(races), args, threads=args.threads, packages=PEERS, part="start-up")
    speeds = [speed_of(results) for results in races.values()]
    if min(speeds) < args.need:
        faults.append(f"the least speed is below {args.need}")
    if statistics.geometric_mean(speeds) < args.need_mean:
        faults.append(f"the mean speed is below {args.need_mean}")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        measure(*sys.argv[2:])
    else:
        main()
