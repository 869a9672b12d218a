"""Whatever holds a compiled model can be copied, and says why it cannot be pickled."""

import copy
import gc
import pickle

import numpy as np
import pytest
from onnx.helper import make_node

import tilewright as tw
from support import onnx_model
from tilewright.onnx import backend

X = np.float32([1, -2, 3])
NEGATE = onnx_model([make_node("Neg", ["x"], ["y"])], {"x": X})


def compiled(target, folder):
    return tw.compile(NEGATE, target), lambda model: model.run({"x": X})["y"]


def specialised(target, folder):
    rankless = onnx_model([make_node("Neg", ["x"], ["y"])], {"x": None})
    return tw.compile(rankless, target), lambda model: model.run({"x": X})["y"]


def loaded(target, folder):
    tw.export(NEGATE, folder / "out")
    return tw.load(folder / "out"), lambda model: model.run({"x": X})["y"]


def built(target, folder):
    x = tw.placeholder((3,), "float32")
    return tw.build([x], tw.compute((3,), lambda i: -x[i]), target), lambda kernel: kernel(X)


def session(target, folder):
    return tw.InferenceSession(NEGATE), lambda session: session.run(None, {"x": X})[0]


def prepared(target, folder):
    return backend.prepare(NEGATE), lambda rep: rep.run([X])[0]


def assert_copies(make, target, folder):
    original, run = make(target, folder)
    with pytest.raises(tw.Error, match=r"cannot be pickled.*tw\.export"):
        pickle.dumps(original)
    copies = [copy.copy(original), copy.deepcopy({"held": original})["held"]]
    del original
    while copies:  # Each outlives the original, and the copies before it.
        gc.collect()
        assert run(copies.pop()).tolist() == [-1, 2, -3]


@pytest.mark.parametrize("make", [compiled, specialised, built])
def test_models_and_kernels(make, target, tmp_path):
    assert_copies(make, target, tmp_path)


@pytest.mark.parametrize("make", [loaded, session, prepared])
def test_exports_and_the_interfaces_of_other_runtimes(make, tmp_path):
    assert_copies(make, "cpu", tmp_path)
