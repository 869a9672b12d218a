"""Opens a model in the engines that we race. Only this module imports them, and they are optional."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Runner = Callable[[Mapping[str, Any]], list[Any]]
"""A function that takes inputs by name, and returns the outputs in order."""
InputShapes = Mapping[str, Sequence[int]]


def open_onnxruntime(path: str, threads: int, fixed: InputShapes) -> Runner:
    """Open a model in ONNX Runtime. `fixed` has the shapes of the inputs whose open sizes it may take as known."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    sizes = (pair for x in session.get_inputs() for pair in zip(x.shape, fixed.get(x.name, ()), strict=False))
    if named := {name: size for name, size in sizes if isinstance(name, str)}:
        for name, size in named.items():
            options.add_free_dimension_override_by_name(name, size)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def open_openvino(path: str, threads: int, fixed: InputShapes) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    model = path
    if fixed:
        (read := core.read_model(path)).reshape({name: openvino.PartialShape([*x]) for name, x in fixed.items()})
        model = read
    # It would otherwise compute in bfloat16 where the processor has that.
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).to_tuple())


class _Peer(NamedTuple):
    title: str
    open: Callable[[str, int, InputShapes], Runner]


PEERS = {"onnxruntime": _Peer("ONNX Runtime", open_onnxruntime), "openvino": _Peer("OpenVINO", open_openvino)}
"""The peers, by the name of their module, which is also that of the package to install."""
