"""Products of data that is rounded to int8 with weights in blocks, which CPUs sum in integers."""

import platform

import numpy as np
import pytest
from onnx import helper

import tilewright as tw
from block_products import assert_is_product, check_extreme_codes, gguf_bytes, rounded
from support import CPU_TARGETS, assert_close, compiled, configs, distance, onnx_model, random_array, run_onnxruntime
from tilewright import ops
from tilewright.ops.gguf import FORMAT_NAMES
from tilewright.runtime.jit import host_processor


def gguf_weights(rng, name, shape):
    """The weights, their values, and their bytes in a file. ONNX's evaluator vouches for the decoding elsewhere."""
    data = gguf_bytes(rng, name, shape)
    if name == "mxfp4":  # Its scales span all of float32, which leaves sums no room.
        data[::17] = 120 + data[::17] % 16
    weights = ops.dequantise_gguf(tw.constant(data), name, shape)
    return weights, tw.build([], weights, "reference")().astype(float), data.size


def quick_for(quick, values):
    return [value if value in quick else pytest.param(value, marks=pytest.mark.long) for value in values]


@pytest.mark.parametrize("name", quick_for(["q4_0", "q5_1", "q4_k", "q6_k", "iq4_nl"], FORMAT_NAMES))
@pytest.mark.parametrize("machine", quick_for(["cpu"], CPU_TARGETS))
def test_one_packed_copy_of_each_gguf_format_serves_any_number_of_rows(name, machine, rng):
    weights, values, size = gguf_weights(rng, name, [61, 512])
    x = tw.placeholder((tw.dim("rows"), 512), name="x")
    with configs() as used:
        artifact = compiled([x], {"y": ops.dense(ops.round_to_int8(x), weights)}, machine)
    assert "cpu/block_dense/panels" in used
    assert artifact.weights.size < (1.45 if name.endswith("fp4") else 1.35) * size
    model = artifact.open(None)
    for rows in (1, 2, 5, 19, 131):
        data = random_array(rng, (rows, 512))
        assert_is_product(model.run({"x": data})["y"], data, values)


@pytest.mark.parametrize("block", quick_for([32], [16, 32]))
@pytest.mark.parametrize("bits", quick_for([4, 8], range(2, 9)))
def test_no_instruction_overflows(cpu, bits, block, rng):
    features = host_processor()[2]
    if not cpu.startswith("cpu") or platform.machine() != "x86_64":
        pytest.skip("the plugins test their own instructions")
    native = "vpdpbusd" if {"avx512vnni", "avxvnni"} & set(features) else "pmaddubsw"
    instruction = {"cpu": native, "cpu:x86-64-v3": "pmaddubsw", "cpu:x86-64": "int16"}[cpu]
    check_extreme_codes(rng, cpu, instruction, bits, block)


def test_a_row_depends_on_no_other_and_keeps_its_nan(target, rng):
    weights, values, _ = gguf_weights(rng, "q4_0", [37, 96])
    x = tw.placeholder((5, 96))
    data = random_array(rng, x.shape)
    data[0] = 0
    data[1, 3] = 1e30
    data[2] *= 1e-20
    want = rounded(data) @ values.T
    data[3, 40] = np.nan
    got = tw.build([x], ops.dense(ops.round_to_int8(x), weights), target)(data)
    assert np.isnan(got[3]).all()
    assert not got[0].any()
    for row in (1, 2, 4):
        assert distance(got[row].astype(float), want[row]) < 1e-5


def test_a_decoders_products_share_kernels_and_its_embedding_is_stored_once(rng):
    table, table_values, table_size = gguf_weights(rng, "q8_0", [93, 64])
    (gate, gate_values, size), (up, up_values, _) = (gguf_weights(rng, "q4_0", [64, 64]) for _ in range(2))
    ids = tw.placeholder((1, tw.dim("count")), "int64", "ids")
    embedded = ops.round_to_int8(ops.take(table, ids, 0))
    hidden = ops.multiply(ops.tanh(ops.dense(embedded, gate)), ops.dense(embedded, up))
    artifact = compiled([ids], {"hidden": hidden, "logits": ops.dense(ops.round_to_int8(hidden), table)})
    assert len(artifact.plan.launches) == 3
    assert artifact.weights.size < 1.05 * (table_size + 2 * size)
    model = artifact.open(None)
    for given in ([[92]], [[0, -1, 17, 48, 48, 5, 64]]):
        got = model.run({"ids": np.array(given)})
        rows = rounded(table_values[np.array(given)].astype("f"))
        assert distance(got["hidden"].astype(float), np.tanh(rows @ gate_values.T) * (rows @ up_values.T)) < 1e-5
        assert_is_product(got["logits"], got["hidden"], table_values)
    with pytest.raises(tw.Error, match="93"):
        model.run({"ids": np.array([[93]])})


@pytest.mark.parametrize("name", quick_for(["q4_0"], ["q4_0", "q5_1", "q8_0", "q4_k", "q6_k", "iq4_nl"]))
def test_every_target_keeps_the_weights_narrow(cpu, device, name, rng):
    weights, values, size = gguf_weights(rng, name, [187, 256])
    x = tw.placeholder((tw.dim("rows"), 256), name="x")
    device = None if cpu.startswith("cpu") else device
    artifact = compiled([x], {"y": ops.dense(ops.round_to_int8(x), weights)}, cpu, device)
    assert artifact.weights.size < 1.4 * size
    model = artifact.open(device)
    for rows in (1, 11):
        data = random_array(rng, (rows, 256))
        assert_is_product(model.run({"x": data})["y"], data, values)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 32, False), (4, 128, True), (8, 16, True), (2, 64, False)]
)
def test_the_accuracy_level_decides_whether_matmul_n_bits_rounds(bits, block, has_zeros, rng):
    columns, depth = 45, 200
    count = -(-depth // block)
    stored = {
        "codes": rng.integers(256, size=(columns, count, block * bits // 8)).astype(np.uint8),
        "scales": rng.uniform(0.01, 0.02, (columns, count)).astype("f"),
    }
    if has_zeros:
        stored["zeros"] = rng.integers(256, size=(columns, -(-count * bits // 8))).astype(np.uint8)

    def model(level):
        attributes = {"N": columns, "K": depth, "bits": bits, "block_size": block, "accuracy_level": level}
        node = helper.make_node("MatMulNBits", ["x", *stored], ["y"], domain="com.microsoft", **attributes)
        made = onnx_model([node], {"x": ("rows", depth)}, weights=stored)
        made.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return made

    values = run_onnxruntime(model(1), {"x": np.eye(depth, dtype="f")})[0].T.astype(float)
    data = random_array(rng, (7, depth))
    assert_close(tw.compile(model(1)).run({"x": data})["y"], (data @ values.T).astype("f"))
    with configs() as used:
        assert_is_product(tw.compile(model(4)).run({"x": data})["y"], data, values)
    assert "cpu/block_dense/panels" in used
