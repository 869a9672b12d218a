"""The benchmark that times each operator."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

import operator_sweep
from operator_cases import cases
from operator_sweep import Timing
from support import standard_converters
from tilewright.onnx.functions import EXPANDED


def test_each_operator_that_both_engines_run_has_a_case():
    kernels = [each for each in get_all_opkernel_def() if each.provider == "CPUExecutionProvider"]
    theirs = {f"{each.domain}.{each.op_name}".lstrip(".") for each in kernels if each.domain in ("", "ai.onnx.ml")}
    left_out = theirs.intersection({*standard_converters(), *EXPANDED}) - {case.op for case in cases()}
    steering = {"If", "Loop", "Scan", "ai.onnx.ml.ZipMap"}
    assert {op for op in left_out - steering if "Sequence" not in op and "Optional" not in op} == set()


def test_a_case_loses_if_it_is_slow_or_grows_faster():
    assert not operator_sweep.loses(Timing(19, 10), Timing(190, 100))
    assert not operator_sweep.loses(Timing(1, 10), Timing(90, 100))
    assert operator_sweep.loses(Timing(21, 10), Timing(100, 100))
    assert operator_sweep.loses(Timing(2, 10), Timing(110, 100))


def test_a_wrong_result_gets_no_time():
    with pytest.raises(SystemExit, match="our values"):
        operator_sweep.require_agreement(cases()[0], [np.float32([1, np.nan])], [np.float32([1, 2])])
