import device_cases
import gpu_suite


class TestOpenCL(gpu_suite.OpenCLSuite):
    target = "opencl"
    templates = device_cases.GENERAL
    models = {
        "resnet18": ["gpu/conv2d/direct", "gpu/max_pool/direct", "gpu/dense/vector"],
        "mobilenetv2": ["gpu/conv2d/direct", "gpu/depthwise_conv2d/direct"],
        "minilm": ["gpu/dense/direct", "gpu/batch_matmul/direct", "gpu/rows"],
    }
