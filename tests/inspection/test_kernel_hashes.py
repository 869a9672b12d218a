import re

import onnx

from growing_graphs import Builder
from kernel_hashes import code_hash, differences, record


def recorded(folder, activation="Relu", *, is_pooled_first=False, axis="batch"):
    g = Builder()
    x = g.input(axis, 8, 9, 9)
    if is_pooled_first:
        x = g("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
    x = g(activation, g("Conv", g("Conv", x, g.weights(8, 8, 2, 2)), g.weights(8, 8, 2, 2)))
    onnx.save(g.model(g("Softmax", g("MatMul", g("Flatten", x), g.weights(8 * 7 * 7, 5)))), folder / "model.onnx")
    return record([folder / "model.onnx"], ["cpu:x86-64-v3"])


def test_only_the_kernels_that_change_are_shown(tmp_path):
    before = recorded(tmp_path)
    assert not list(differences(before, recorded(tmp_path, axis="images")))

    _, went, came = differences(before, recorded(tmp_path, "Tanh"))
    assert re.match(r"  - #\d conv2d \+ relu ", went)
    assert re.match(r"  \+ #\d conv2d \+ tanh ", came)

    later = list(differences(before, recorded(tmp_path, is_pooled_first=True)))
    assert any("max_pool" in line for line in later)
    assert not any("relu" in line or "softmax" in line for line in later)


def test_the_names_in_c_do_not_count_but_what_they_stand_for_does():
    same = code_hash("void kernel3_0(float* data_0, float* sum_1) { sum_1[0] = exp(data_0[2]); }")
    assert same == code_hash("void kernel7_0(float* x_0, float* conv_acc_1) { conv_acc_1[0] = exp(x_0[2]); }")
    assert same != code_hash("void kernel3_0(float* data_0, float* sum_1) { data_0[0] = exp(sum_1[2]); }")
    assert code_hash("v_1 = read_2(data_0);") != code_hash("v_1 = shuffle_2(data_0);")


def test_a_model_that_only_one_record_has_is_a_difference():
    one = {"a.onnx on cpu": [{"hash": "0", "summary": "relu"}]}
    assert list(differences(one, {})) == ["a.onnx on cpu: 1 kernels before, and 0 after", "  - #0 relu"]
