import pytest

import gpu_suite


@pytest.mark.conformance("opencl", only="template", samples=(4, 50))
@pytest.mark.conformance("opencl", only=["op", "symbolic", "fusion", "model"], samples=(1, 50), every=19)
def test_conformance(case):
    case.run()


@pytest.mark.conformance("opencl", only="template", samples=(2, 8), every=3, device="oclgrind", small=True)
def test_oclgrind_finds_nothing(case):
    case.run()


class TestOpenCL(gpu_suite.Suite):
    target = "opencl"
    models = {
        "resnet18": ["gpu/conv2d/direct", "gpu/max_pool/direct", "gpu/dense/vector"],
        "mobilenetv2": ["gpu/conv2d/direct", "gpu/depthwise_conv2d/direct"],
        "minilm": ["gpu/dense/direct", "gpu/batch_matmul/direct", "gpu/rows"],
    }
