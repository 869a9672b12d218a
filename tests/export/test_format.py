"""Each format version is a promise: every later release opens it.

Never write the samples in `format1` and `format2` again. If a test here fails, either undo the change, or give exports
a new version and keep a reader for these.
"""

import json
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from c_programs import STRICT, build, check
from export_cases import exported, rewrite_manifest
from tilewright.ir import expr, index
from tilewright.ir.index import ZERO
from tilewright.ir.kernel import Texture
from tilewright.ir.tensor import Check
from tilewright.runtime import format1, manifest
from tilewright.runtime.plan import (
    Append,
    Branch,
    Launch,
    LaunchGrid,
    Phase,
    Place,
    Plan,
    ReadSize,
    Reserve,
    SetSizes,
    Signature,
    Swap,
    TensorInfo,
    While,
)
from tilewright.runtime.plan_json import plan_from_json, plan_to_json

FORMAT1 = Path(__file__).with_name("format1")
GOLDEN = json.loads((FORMAT1 / "manifest.json").read_text())


def test_a_plan_of_version_1_becomes_statements():
    n, m, found = tw.dim("rows of format 1"), tw.dim("columns of format 1"), tw.dim("found#0")
    is_small, is_odd = expr.below_zero(n - 100), expr.below_zero(-(m % 2))
    signature = Signature(
        (TensorInfo("x", tw.DType.FLOAT32, (n, m)),),
        (TensorInfo("positive", tw.DType.FLOAT32, (found,)), TensorInfo("total", tw.DType.INT64, ())),
        (Check(~(is_small & is_odd) | expr.below_zero(m - 2), "the sizes do not suit"),),
        ((found.atom, "a size is negative"),),
    )
    places = (
        Place("input 0", ZERO, n * m * 4),
        Place("count found#0", ZERO, ZERO + 8),
        Place("weights", ZERO + 64, ZERO + 96, (Texture(3, 4), tw.DType.FLOAT16)),
        Place("arena", (n + 15) // 16 * 64, tw.maximum(m, 7)),
    )
    grid = LaunchGrid((tw.minimum(n, 9), ZERO + 1, ZERO + 1), (32, 2, 1), n * m)
    first = Launch("count_0", places, (n, m), ZERO + 128, ("an index is out of range",), "count", grid)
    second = Launch("copy_1", places[:1], (found,), ZERO, (), "copy", LaunchGrid((found,), (1,), None))
    third = Launch("copy_2", (), (), ZERO, (), "copy")
    body = (
        Reserve("output 1", ZERO + 8),
        Reserve("count found#0", ZERO + 8),
        Phase((first,), n * 64, ZERO),
        ReadSize(found.atom, "count found#0", tw.DType.INT64, "a size is negative"),
        Reserve("output 0", found * 4),
        Phase((second, third), found * 4, ZERO + 256, kept_bytes=n * 64),
    )
    plan, parts = format1.upgraded(manifest.read(FORMAT1)["plan"])
    assert (plan_to_json(plan), parts) == (plan_to_json(Plan(signature, body)), [])


def every_construct():
    n, flag, rows, iteration = (tw.dim(f"{name} of format 2") for name in ("n", "flag", "rows", "iteration"))
    half = index.named(n // 2 + 1, "size_half")
    rest = index.named(tw.maximum(half * 3, 4), "size_rest")
    signature = Signature(
        (TensorInfo("x", tw.DType.FLOAT32, (n,)), TensorInfo("flag", tw.DType.BOOL, ())),
        (TensorInfo("y", tw.DType.FLOAT32, (rows, rest)),),
        (Check(expr.below_zero(half - 100) | ~expr.below_zero(-(n % 2)), "the sizes do not suit"),),
        ((rows.atom, "a size is negative"),),
    )
    places = (
        Place("arena", half * 64, rest * 4),
        Place("weights", ZERO + 64, ZERO + 96, (Texture(3, 4), tw.DType.FLOAT16)),
        Place("row", ZERO, rest * 4),
    )
    grid = LaunchGrid((tw.minimum(n, 9), ZERO + 1, ZERO + 1), (32, 2, 1), n * rest)
    launch = Launch("kernel0", places, (n, rest), ZERO + 128, ("an index is out of range",), "node 'a' (Add)", grid)
    repeated = (
        Check(expr.below_zero(iteration - 1000), "it has gone on too long"),
        Reserve("row", rest * 4),
        Phase((launch,), rest * 128, ZERO + 256, kept_bytes=ZERO + 64),
        Swap("row", "last row"),
        Append("stack", iteration * rest * 4, "last row", rest * 4),
    )
    then = While("node 'loop' (Loop)", iteration.atom, expr.TRUE, repeated), SetSizes((rows.atom,), (iteration,))
    body = (
        ReadSize(flag.atom, "input 1", tw.DType.BOOL),
        Branch("node 'if' (If)", expr.below_zero(-flag), then, (SetSizes((rows.atom,), (ZERO,)),)),
    )
    return Plan(signature, body, updated_inputs=(0,))


def test_version_2_is_written_and_read_as_it_was():
    stored = manifest.read(FORMAT1.with_name("format2"))
    plan = every_construct()  # Its sizes must stay alive, since a product orders its factors by their age.
    assert json.loads(manifest.encode({"plan": plan_to_json(plan)})) == stored
    assert json.loads(manifest.encode({"plan": plan_to_json(plan_from_json(stored["plan"]))})) == stored


def test_each_size_is_stored_once_however_often_it_is_used():
    size = tw.dim("n")
    for depth in range(40):  # As a tree, it would have 2 ** 40 leaves.
        size = tw.maximum(size // 2 + depth, size % 7 + size // 3)
    plan = Plan(Signature((), ()), tuple(Reserve(f"buffer {n}", size) for n in range(100)))
    data = plan_to_json(plan)
    assert len(data["sizes"]) < 40 * 12
    assert plan_from_json(data).body[-1].bytes is size


def test_an_export_has_the_same_fields():
    fields = manifest.read(exported("lookup"))
    assert {key: type(value) for key, value in fields.items()} == {key: type(value) for key, value in GOLDEN.items()}
    assert fields["files"]["lookup.h"] == [
        len(data := (exported("lookup") / "lookup.h").read_bytes()),
        manifest.digest(data),
    ]
    assert manifest.digest(b"tilewright") == "f36fc683e25cd4b5f5e0a0c63469c4df"


def test_load_calls_a_library_as_it_did(tmp_path):
    folder = Path(shutil.copytree(FORMAT1, tmp_path / "export"))
    check(["cc", *STRICT, "-shared", "-fPIC", "old.c", "-o", "libold.so"], cwd=folder)
    code = (folder / "libold.so").read_bytes()
    rewrite_manifest(folder, triple=platform.machine(), files={"libold.so": [len(code), manifest.digest(code)]})
    model = tw.load(folder, threads=3)
    got = model.run({"x": np.float32([[1, -2], [3, 4]])})
    assert (got["positive"].tolist(), got["total"]) == ([1, 3, 4], 3 * 4)
    with pytest.raises(tw.Error, match="nothing is positive"):
        model.run({"x": np.zeros((2, 2), "float32")})
    with pytest.raises(tw.Error, match="the sizes do not suit"):
        model.run({"x": np.ones((2, 3), "float32")})


def test_the_header_declares_what_it_did(tmp_path):
    source = """
        #include <stddef.h>
        #include "net.h"
        int net_open(const char*, int, net_model**);
        int net_run(net_model*, const net_tensor*, net_tensor*, int64_t*);
        void net_free(void*);
        void net_close(net_model*);
        const char* net_message(int);
        int main(void) {
          int numbers[] = {NET_OK, NET_BAD_ARGUMENT, NET_NO_WEIGHTS, NET_BAD_WEIGHTS, NET_WRONG_PROCESSOR,
                           NET_NO_MEMORY, NET_NO_THREADS};
          for (int n = 0; n < 7; n++) if (numbers[n] != n) return 1;
          return offsetof(net_tensor, bytes) != 8 || offsetof(net_tensor, rank) != 16 || sizeof(net_tensor) != 56 ||
                 NET_INPUTS != 1 || NET_OUTPUTS != 1 || NET_COUNTS != 0 || NET_MAX_RANK != 4;
        }
    """
    check([build(source, [exported("net")], tmp_path / "main")])
