"""Deep graphs whose sizes would grow with each layer if they were written out: they compile, and are right."""

import cProfile
import json
import pstats

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as failures

import tilewright as tw
from c_programs import CProgram
from growing_graphs import FAMILIES, Builder, build
from support import assert_close, random_array, run_onnxruntime
from tilewright.ops import definition

FEWER_LAYERS = {"strided_convolutions": 4, "pool_and_resize": 4, "wide_concat": 4, "concat_inputs": 4}


def feeds_of(rng, model, sizes):
    """Named axes take `sizes` in turn. Unnamed ones take the first, or on the first axis sometimes 1, to broadcast."""
    feeds = {}
    for x in model.graph.input:
        dims = x.type.tensor_type.shape.dim
        shape = [
            dim.dim_value or (sizes[axis % len(sizes)] if dim.dim_param else sizes[0] if axis or rng.integers(2) else 1)
            for axis, dim in enumerate(dims)
        ]
        feeds[x.name] = random_array(rng, shape)
    return feeds


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_onnxruntime_at_any_size(name, target, rng):
    proto = build(name, FEWER_LAYERS.get(name, 7))
    model, compared = tw.compile(proto, target), 0
    for sizes in [(13, 6, 5), (5, 11, 2), (2, 3, 7), (1, 1, 1), (0, 3, 2)]:
        feeds = feeds_of(rng, proto, sizes)
        try:
            (want,) = run_onnxruntime(proto, feeds)
        except (failures.Fail, failures.InvalidArgument, failures.RuntimeException):
            continue
        assert_close(*model.run(feeds).values(), want, message=str(sizes))
        compared += 1
    assert compared >= 3


@pytest.mark.parametrize("name", FAMILIES)
def test_further_layers_take_no_more_work_than_earlier_ones(name):
    """Counts Python's calls. Twice the layers add twice as many if the work is linear, and four times if quadratic."""

    def calls(layers):
        proto, profile = build(name, layers), cProfile.Profile()
        definition._definitions.clear()  # Or it would gain from the smaller models' work.
        profile.runcall(tw.compile, proto, "reference")
        return pstats.Stats(profile).total_calls

    calls(1)
    few, some, many = map(calls, (8, 16, 32))
    assert many - some < 2.8 * (some - few)


@pytest.mark.parametrize("name", ["position_bias", "unet", "expand"])
def test_sizes_that_are_plainly_equal_keep_one_form(name):
    shapes = {str(tw.compile(build(name, layers), "reference").outputs[0].shape[:2]) for layers in (2, 3, 20)}
    assert len(shapes) == 1


def test_a_concat_of_many_tensors_keeps_their_order(target, rng):
    g = Builder()
    x = g.input("n", 3)
    proto = g.model(g.join(*(g("Add", x, np.float32(k)) if k % 7 == 0 else x for k in range(131)), axis=1))
    data = random_array(rng, (5, 3))
    want = np.concatenate([data + np.float32(k) if k % 7 == 0 else data for k in range(131)], axis=1)
    assert_close(*tw.compile(proto, target).run({x: data}).values(), want)


@pytest.mark.parametrize("name", ["halves", "sizes_from_data", "branches"])
def test_named_sizes_go_through_the_cache_an_export_and_c(name, rng, tmp_path):
    proto, folder, compiles = build(name, 5), tmp_path / "export", []
    tw.compile(proto)
    cached = tw.compile(proto, progress=lambda *step: compiles.append(step))
    tw.export(proto, folder, name="deep")
    assert (compiles, json.loads((folder / "manifest.json").read_text())["format"]) == ([], 2)
    loaded, program = tw.load(folder), CProgram(folder, tmp_path)
    for rows in (41, 6, 1):
        feeds = feeds_of(rng, proto, [rows])
        (want,) = run_onnxruntime(proto, feeds)
        for (got,) in (cached.run(feeds).values(), loaded.run(feeds).values(), program.run(feeds).outputs):
            assert_close(got, want)


def test_a_misfit_names_the_inputs_behind_a_named_size():
    model = tw.compile(build("unnamed_axes", 6))
    feeds = {x.name: np.ones((3, 4), "float32") for x in model.inputs} | {"x6": np.ones((2, 4), "float32")}
    with pytest.raises(tw.Error, match=r"size_\w{8} = 3.* = 2 from axis 0 of 'x6'"):
        model.run(feeds)
