"""Random models that work out their own shapes and sequences, against ONNX Runtime. `--seeds 10000` runs that many."""

import contextlib

import numpy as np
import onnx
import pytest

import tilewright as tw
from sequence_programs import SequenceProgram
from shape_programs import ShapeProgram


def check(program, target):
    runs = program.runs(5)
    if not runs:
        pytest.skip("ONNX Runtime takes none of this model's feeds")
    text = onnx.printer.to_text(program.model)
    model = tw.compile(program.model, target)
    for feeds, wants in runs:
        if wants is None:  # Such a run may succeed here, but it must not crash, or spoil the runs after it.
            with contextlib.suppress(tw.Error):
                model.run(feeds)
            continue
        outputs = model.run(feeds)
        for info, want in zip(program.model.graph.output, wants, strict=True):
            got = outputs[info.name]
            # A size from data that turns out to be 0 keeps that value in a Reshape, where ONNX would copy another.
            may_differ = got.size == want.size == 0 and got.ndim == want.ndim and "Reshape" in text
            assert may_differ or np.array_equal(got, want), f"{info.name} on {target} for {feeds}:\n{text}"


@pytest.mark.seeds(25, 300)
def test_a_shape_program_matches_onnx_runtime(seed):
    check(ShapeProgram(seed), "reference")


@pytest.mark.seeds(4, 30)
def test_a_shape_program_is_right_on_any_target(target, seed):
    check(ShapeProgram(100_000 + seed), target)


@pytest.mark.seeds(6, 100)
def test_a_sequence_program_matches_onnx_runtime(seed):
    check(SequenceProgram(seed), "reference")


@pytest.mark.long
@pytest.mark.seeds(2, 10)
def test_a_sequence_program_is_right_on_any_target(target, seed):
    check(SequenceProgram(100_000 + seed), target)
