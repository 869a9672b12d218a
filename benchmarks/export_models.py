"""Write the benchmark models as ONNX files. Usage: export_models.py DIR [NAME...]

Needs torch, transformers and onnx. Weights are the published ones for resnet50, vit and
minilm; the others get seeded ones, with batch norm calibrated to keep activations at scale.
minilm_int8 is the published, dynamically quantised file. For an image model, NAME_int8 is NAME
quantised statically into QuantizeLinear/DequantizeLinear pairs, which needs onnxruntime too.
NAME_fp16 is NAME converted to float16 by onnxruntime's converter, with float32 inputs and outputs.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers as hf
from huggingface_hub import hf_hub_download

IMAGE = (1, 3, 224, 224)
classifier = hf.AutoModelForImageClassification


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        out = self.model(x)
        return out if isinstance(out, torch.Tensor) else out[0]


def calibrated(model: Any, shape: tuple[int, ...]) -> Any:
    for layer in model.modules():
        if isinstance(layer, (torch.nn.Conv2d, torch.nn.Linear)):
            torch.nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, *shape[1:]))
    return model


def seeded(config: Any) -> Any:
    return calibrated(classifier.from_config(config), IMAGE)


RESNET18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
EXPORTED: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "resnet50": (lambda: classifier.from_pretrained("microsoft/resnet-50"), IMAGE),
    "resnet18": (lambda: seeded(hf.ResNetConfig(**RESNET18, num_labels=1000)), IMAGE),
    "mobilenetv2": (lambda: seeded(hf.MobileNetV2Config(num_labels=1000, tf_padding=False)), IMAGE),
    "vit": (lambda: classifier.from_pretrained("google/vit-base-patch16-224", attn_implementation="eager"), IMAGE),
}
DOWNLOADED = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}


def quantise(source: Path, path: Path) -> None:
    """Quantise an image model statically. It is calibrated on noise, which is what the race feeds it."""
    from onnxruntime.quantization import QuantType, quantize_static

    feeds = ({"x": torch.randn(IMAGE).numpy()} for _ in range(4))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(source, path, reader, per_channel=True, activation_type=QuantType.QUInt8)


def convert_to_float16(source: Path, path: Path) -> None:
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(path))


def write(folder: Path, name: str) -> Path:
    path = folder / f"{name}.onnx"
    if path.exists():
        return path
    torch.manual_seed(0)
    if name in DOWNLOADED:
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", DOWNLOADED[name]), path)
    elif name.endswith("_int8"):
        quantise(write(folder, name.removesuffix("_int8")), path)
    elif name.endswith("_fp16"):
        convert_to_float16(write(folder, name.removesuffix("_fp16")), path)
    else:
        build, shape = EXPORTED[name]
        model = FirstOutput(build()).eval()
        example = (torch.randn(shape),)
        torch.onnx.export(
            model, example, str(path), input_names=["x"], output_names=["y"], opset_version=17, dynamo=False
        )
    print(name, path.stat().st_size)
    return path


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or [*EXPORTED, *DOWNLOADED]:
        write(folder, name)


if __name__ == "__main__":
    main()
