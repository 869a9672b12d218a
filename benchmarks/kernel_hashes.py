"""Records a hash of each kernel that is generated for some models and targets, and shows what a change did to them.

    kernel_hashes.py record before.json models/*.onnx       then change the compiler
    kernel_hashes.py record after.json models/*.onnx
    kernel_hashes.py compare before.json after.json         exits with 1 if any kernel differs

A hash covers a kernel's generated code, without the names of its variables and without its place in the run. So code
that only moves or is renamed changes no hash. The code comes from `tilewright inspect`, and no device is needed.
"""

import argparse
import hashlib
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import product
from pathlib import Path

TARGETS = (
    "cpu:x86-64-v3", "cpu:x86-64-v4", "arm_cpu:cortex-a7", "arm_cpu:neoverse-n1",
    "opencl", "mali", "adreno", "intel_graphics", "cuda:sm_80",
)  # fmt: skip
"""These name their processors, so a record does not depend on the machine that makes it."""

Kernel = dict[str, str]
Record = dict[str, list[Kernel]]
"""The kernels of each model on each target, in the order of a run."""


def code_hash(code: str) -> str:
    """The C printer names a variable by a hint and a number, and the number alone tells it from the others."""
    code = re.sub(r"kernel\d+", "kernel", code)
    code = re.sub(r"\b[a-z][a-z0-9_]*(_\d+)\b(?!\()", r"\1", code)
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def kernels_of(model: Path, target: str) -> list[Kernel]:
    device = [] if target.startswith("cpu") else ["--device", "emulated"]
    command = ["inspect", str(model), "--target", target, *device, "--threads", "2", "--code", "--json"]
    done = subprocess.run([sys.executable, "-m", "tilewright", *command], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{model} on {target}: {done.stderr.strip()}")
    return [
        {
            "hash": code_hash(kernel["code"]),
            "summary": f"{' + '.join(kernel['operators'])} {kernel['shape']} by {kernel['template']}",
        }
        for kernel in json.loads(done.stdout)["kernels"]
    ]


def record(models: Sequence[Path], targets: Sequence[str]) -> Record:
    return {f"{model} on {target}": kernels_of(model, target) for model, target in product(models, targets)}


def differences(before: Record, after: Record) -> Iterator[str]:
    """A line for each model and target that differs, and under it one for each kernel that went or came."""
    for name in before | after:
        old, new = before.get(name, []), after.get(name, [])
        matcher = SequenceMatcher(None, [k["hash"] for k in old], [k["hash"] for k in new], autojunk=False)
        edits = [edit[1:] for edit in matcher.get_opcodes() if edit[0] != "equal"]
        if edits:
            yield f"{name}: {len(old)} kernels before, and {len(new)} after"
        for old_start, old_end, new_start, new_end in edits:
            yield from (f"  - #{n} {old[n]['summary']}" for n in range(old_start, old_end))
            yield from (f"  + #{n} {new[n]['summary']}" for n in range(new_start, new_end))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    comparing = commands.add_parser("compare")
    recording.add_argument("file", type=Path, help="a new file for the record")
    recording.add_argument("models", type=Path, nargs="+")
    recording.add_argument("--targets", nargs="+", default=TARGETS)
    comparing.add_argument("files", type=Path, nargs=2)
    args = parser.parse_args()
    if args.command == "record":
        if args.file.exists():
            parser.error(f"{args.file} is there already; name a new file for the record, before the models")
        args.file.write_text(json.dumps(record(args.models, args.targets), indent=1))
    else:
        before, after = (json.loads(file.read_text()) for file in args.files)
        lines = list(differences(before, after))
        print("\n".join(lines) or f"All {sum(map(len, after.values()))} kernels are the same.")
        sys.exit(bool(lines))


if __name__ == "__main__":
    main()
