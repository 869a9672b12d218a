"""Finds what has been added to the real package's options, which have no way to read most of it back.

While the patch is in force, it notes each addition as it is made. Other options are given to ONNX Runtime along with a
probe: a model with no nodes, which has the same axes and the same initializers' names as the caller's. The sizes and
the values that the probe then shows are the ones that were added.
"""

import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.onnxruntime.declarations import Declared
from tilewright.onnxruntime.element_types import code_of
from tilewright.onnxruntime.environment import real_onnxruntime
from tilewright.onnxruntime.initializers import initializer_names
from tilewright.onnxruntime.messages import Graph, Message, Model, Tensor, Type, ValueInfo
from tilewright.onnxruntime.options import Additions, SessionOptions
from tilewright.protobuf import encode_field, encode_integer

noted_options: weakref.WeakKeyDictionary[Any, SessionOptions] = weakref.WeakKeyDictionary()
"""For each real `SessionOptions` that was made under the patch, one of ours that has had the same additions."""
without_adapter: weakref.WeakSet[Any] = weakref.WeakSet()
"""The real `RunOptions` that were made under the patch, and have been given no LoRA adapter."""

_FLOAT = code_of(np.dtype(np.float32))
_PROBE_IR_VERSION = 7
_PROBE_OPSET = 13


def additions_to(options: Any, model: Message | None, inputs: Sequence[Declared]) -> Additions:
    """Return what these options add to a model. `model` is None if it is not an ONNX file."""
    if isinstance(options, SessionOptions):
        return options.additions
    real = real_onnxruntime()
    if real is None or not isinstance(options, real.SessionOptions):
        return Additions()
    if options in noted_options:
        return noted_options[options].additions
    return Additions() if model is None else _probed(real, options, sorted(initializer_names(model)), inputs)


def has_adapter(run_options: Any) -> bool:
    """Whether these are real `RunOptions` with a LoRA adapter. It feeds inputs that a probe lacks, which fails."""
    real = real_onnxruntime()
    if real is None or not isinstance(run_options, real.RunOptions) or run_options in without_adapter:
        return False
    session = _adapter_probe(real)
    try:
        session.run(None, {}, run_options)
    except Exception:  # Its errors have no base class of their own.
        return True
    return False


@functools.cache
def _adapter_probe(real: Any) -> Any:
    options = real.SessionOptions()
    options.intra_op_num_threads = 1
    return _real_session(real, _probe({}, ["tilewright probe"]), options)


def _real_session(real: Any, model: bytes, options: Any) -> Any:
    """Do the real constructor's own work, without the part that the patch replaces."""
    session = object.__new__(real.InferenceSession)
    initialise = getattr(real.InferenceSession.__init__, "without_patch", real.InferenceSession.__init__)
    initialise(session, model, options, ["CPUExecutionProvider"])
    return session


def _probed(real: Any, options: Any, initializers: list[str], inputs: Sequence[Declared]) -> Additions:
    axes = {(axis, "") for each in inputs for axis in each.shape or () if isinstance(axis, str)}
    axes |= {("", denotation.lower()) for each in inputs for denotation in each.denotations if denotation}
    if not axes and not initializers:
        return Additions()
    probed_axes = {f"tilewright probe {number}": axis for number, axis in enumerate(axes)}
    try:
        session = _real_session(real, _probe(probed_axes, initializers), options)
        sizes = {each.name: each.shape[0] for each in session.get_inputs() if isinstance(each.shape[0], int)}
        feeds = {name: np.empty(sizes.get(name, 0), np.float32) for name in probed_axes}
        values = session.run_with_ort_values(
            initializers, {name: real.OrtValue.ortvalue_from_numpy(feed) for name, feed in feeds.items()}
        )
        if profile := session.end_profiling():
            os.remove(profile)
    except Exception as problem:  # Its errors have no base class of their own.
        raise Error(
            "these SessionOptions hold something that cannot be read back from them, such as external initializers. "
            "Make them after tw.patch_onnxruntime(), or use tilewright.onnxruntime.SessionOptions. "
            f"ONNX Runtime said: {problem}"
        ) from None
    additions = Additions()
    for input_name, size in sizes.items():
        name, denotation = probed_axes[input_name]
        (additions.sizes_by_name if name else additions.sizes_by_denotation)[name or denotation] = size
    additions.initializers = {name: x for name, x in zip(initializers, values, strict=False) if x.shape() != [0]}
    return additions


def _probe(axes: dict[str, tuple[str, str]], initializers: list[str]) -> bytes:
    """Serialise a model with an input for each axis, and empty initializers. All of them are its outputs too."""
    graph = [encode_field(Graph.NAME, b"probe")]
    for input_name, (name, denotation) in axes.items():
        axis = encode_field(Type.DIM_PARAM, (name or input_name).encode())
        axis += encode_field(Type.DENOTATION, denotation.encode())
        tensor = encode_integer(Type.ELEMENT, _FLOAT) + encode_field(Type.SHAPE, encode_field(Type.DIM, axis))
        kind = encode_field(ValueInfo.TYPE, encode_field(Type.TENSOR, tensor))
        graph.append(encode_field(Graph.INPUT, encode_field(ValueInfo.NAME, input_name.encode()) + kind))
    for name in initializers:
        empty = encode_integer(Tensor.DIMS, 0) + encode_integer(Tensor.DATA_TYPE, _FLOAT)
        graph.append(encode_field(Graph.INITIALIZER, empty + encode_field(Tensor.NAME, name.encode())))
    for name in (*initializers, *axes):
        graph.append(encode_field(Graph.OUTPUT, encode_field(ValueInfo.NAME, name.encode())))
    opset = encode_field(Model.OPSET_IMPORT, encode_integer(Model.OPSET_VERSION, _PROBE_OPSET))
    return encode_integer(Model.IR_VERSION, _PROBE_IR_VERSION) + opset + encode_field(Model.GRAPH, b"".join(graph))
