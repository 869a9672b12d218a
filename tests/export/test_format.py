"""Each format version is a promise: every later release opens it.

Never write the samples in `format1` and `format2` again. If a test here fails, either undo the change, or give exports
a new version and keep a reader for these.
"""

import json
import platform
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from c_programs import STRICT, build, check
from export_cases import exported, rewrite_manifest
from tilewright.ir import expr, index
from tilewright.ir.kernel import Texture
from tilewright.ir.tensor import Check
from tilewright.runtime import manifest
from tilewright.runtime.plan import Launch, LaunchGrid, Phase, Place, Plan, Signature, Space, TensorInfo

FORMAT1 = Path(__file__).with_name("format1")
GOLDEN = json.loads((FORMAT1 / "manifest.json").read_text())


def every_construct():
    n, m, found, zero = tw.dim("rows of format 1"), tw.dim("columns of format 1"), tw.dim("found#0"), index.ZERO
    is_small, is_odd = expr.below_zero(n - 100), expr.below_zero(-(m % 2))
    signature = Signature(
        (TensorInfo("x", tw.DType.FLOAT32, (n, m)),),
        (TensorInfo("positive", tw.DType.FLOAT32, (found,)), TensorInfo("total", tw.DType.INT64, ())),
        (Check(~(is_small & is_odd) | expr.below_zero(m - 2), "the sizes do not suit"),),
        ((found.atom, "a size is negative"),),
    )
    places = (
        Place(Space.CALLER, zero, n * m * 4),
        Place(Space.SIZES, zero + 16, zero + 8),
        Place(Space.WEIGHTS, zero + 64, zero + 96, (Texture(3, 4), tw.DType.FLOAT16)),
        Place(Space.ARENA, (n + 15) // 16 * 64, tw.maximum(m, 7)),
    )
    grid = LaunchGrid((tw.minimum(n, 9), zero + 1, zero + 1), (32, 2, 1), n * m)
    first = Launch("count_0", places, (n, m), zero + 128, ("an index is out of range",), "count", grid)
    second = Launch("copy_1", places[:1], (found,), zero, (), "copy", LaunchGrid((found,), (1,), None))
    third = Launch("copy_2", (), (), zero, (), "copy")
    return Plan(signature, (Phase((first,), n * 64, zero), Phase((second, third), found * 4, zero + 256)))


def test_the_manifest_and_the_plan_are_written_as_they_were():
    fields = {key: value for key, value in GOLDEN.items() if key not in ("kind", "format", "checksum")}
    assert json.loads(manifest.encode(fields | {"plan": every_construct().to_json()})) == GOLDEN


def test_the_manifest_and_the_plan_are_read_as_they_were():
    def parts(plan):
        checks = [(check.condition, check.message) for check in plan.signature.checks]
        return replace(plan.signature, checks=()), checks, plan.phases

    assert parts(every_construct()) == parts(Plan.from_json(manifest.read(FORMAT1)["plan"]))


def with_named_sizes():
    n, zero = tw.dim("rows of format 2"), index.ZERO
    half = index.named(n // 2 + 1, "size_half")
    rest = index.named(tw.maximum(half * 3, 4), "size_rest")
    signature = Signature(
        (TensorInfo("x", tw.DType.FLOAT32, (n,)),),
        (TensorInfo("y", tw.DType.FLOAT32, (rest,)),),
        (Check(expr.below_zero(half - 100), "the sizes do not suit"),),
        (),
    )
    launch = Launch("copy_0", (Place(Space.ARENA, half * 64, rest * 4),), (n, rest), zero, (), "copy")
    return Plan(signature, (Phase((launch,), rest * 128, zero),))


def test_version_2_holds_named_sizes():
    stored, plan = manifest.read(FORMAT1.with_name("format2")), with_named_sizes()
    found = Plan.from_json(stored["plan"])
    assert (found.signature.outputs, found.phases) == (plan.signature.outputs, plan.phases)
    assert found.signature.checks[0].condition is plan.signature.checks[0].condition
    assert json.loads(manifest.encode({"plan": plan.to_json()})) == stored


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
