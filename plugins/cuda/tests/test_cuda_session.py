"""`InferenceSession` with ONNX Runtime's CUDA provider."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from session_models import SHIFT, W, X

PROVIDERS = ["CUDAExecutionProvider", "CPUExecutionProvider"]


def test_bound_inputs_and_outputs_stay_on_the_gpu(device):
    session = tw.InferenceSession(SHIFT, providers=PROVIDERS, device=device)
    assert session.get_providers() == PROVIDERS
    assert session.get_provider_options()[PROVIDERS[0]] == {"device_id": "0"}
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cuda")
    binding.bind_output("z")
    values = []
    for _ in range(2):
        session.run_with_iobinding(binding)
        values.append(binding.get_outputs()[0])
    assert [value.device_name() for value in binding.get_outputs()] == ["cuda", "cpu"]
    assert_array_equal(binding.copy_outputs_to_cpu()[1], X.T)

    source, result = values
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, source.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, X.shape, result.data_ptr())
    session.run_with_iobinding(binding)
    assert_array_equal(result.numpy(), X + 2 * W)
    assert_array_equal(session.run(["z"], {"x": result})[0], (X + 2 * W).T)
    binding.bind_output("z", "cuda")
    with pytest.raises(tw.Error, match="a buffer to all of them, or to none"):
        session.run_with_iobinding(binding)
