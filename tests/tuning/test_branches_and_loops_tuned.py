"""The tuner reaches kernels inside branches and loops."""

import numpy as np
from onnx.helper import make_node as node

import tilewright as tw
from control_models import BOOL, FLOAT, graph, loop_body
from support import assert_close, configs, onnx_model, random_array, run_onnxruntime


def test_a_product_in_a_branch_in_a_loop_is_tuned_and_its_record_applied(planted, log, rng):
    then = graph([node("MatMul", ["a", "w"], ["c"], "product")], {}, {"c": FLOAT})
    otherwise = graph([node("Neg", ["a"], ["d"])], {}, {"d": FLOAT})
    steps = [
        node("If", ["flag"], ["e"], then_branch=then, else_branch=otherwise),
        node("Concat", ["e", "x"], ["b"], axis=0),
    ]
    loop = node("Loop", ["count", "", "x"], ["y"], body=loop_body(steps, {"a": FLOAT}, {"on": BOOL, "b": FLOAT}))
    feeds = {"x": random_array(rng, (5, 37)), "count": np.array(3), "flag": np.array(True)}
    source = onnx_model([loop], feeds, weights={"w": random_array(rng, (37, 37)) / 6})

    result = tw.tune(source, "planted", log=log, budget=30, inputs=feeds, threads=1)
    (kernel,) = [kernel for kernel in result.kernels if "node 'product' (MatMul)" in kernel.nodes]
    assert (kernel.is_tuned, kernel.config["repeats"]) == (True, 1)
    with configs() as used:
        model = tw.compile(source, "planted", threads=1, records=log)
    assert used["planted/dense/wasteful"]["repeats"] == 1
    assert_close(model.run(feeds)["y"], run_onnxruntime(source, feeds)[0])
