"""Write published models through both of PyTorch's exporters. Usage: export_published.py DIR [NAME...]

Each becomes NAME_script.onnx and NAME_dynamo.onnx. Needs torch, transformers, timm, onnx and onnxscript.
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf


class Export(NamedTuple):
    module: Any
    inputs: dict[str, Any]
    open_axes: dict[str, dict[int, str]]
    outputs: list[str]


class Calling(torch.nn.Module):  # type: ignore[misc]
    """A model with a flat list of inputs and of outputs."""

    def __init__(self, model: Any, call: Any) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *inputs: Any) -> Any:
        return self.call(self.model, *inputs)


def distilbert() -> Export:
    model = hf.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    inputs = {"input_ids": torch.randint(1000, 20000, (2, 9)), "attention_mask": torch.arange(18).view(2, 9) // 16 ^ 1}
    module = Calling(model, lambda model, ids, mask: model(ids, mask).last_hidden_state)
    return Export(module, inputs, {name: {0: "batch", 1: "sequence"} for name in inputs}, ["hidden"])


def gpt2() -> Export:
    """One graph for the prompt and for each token after it: the cache may be empty."""
    model = hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    heads = model.config.n_head
    width = model.config.n_embd // model.config.n_head
    cached = [f"{layer}.{part}" for layer in range(model.config.n_layer) for part in ("key", "value")]

    def step(model: Any, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = hf.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        out = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
        return out.logits, *(x for layer in out.past_key_values.layers for x in (layer.keys, layer.values))

    inputs = {
        "input_ids": torch.randint(1000, 20000, (2, 3)),
        "attention_mask": torch.arange(16).view(2, 8).clamp(max=1),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
        **{f"past.{name}": torch.randn(2, heads, 5, width) for name in cached},
    }
    open_axes = {name: {0: "batch", 2: "past"} for name in inputs}
    open_axes["input_ids"] = open_axes["position_ids"] = {0: "batch", 1: "sequence"}
    open_axes["attention_mask"] = {0: "batch", 1: "total"}
    return Export(Calling(model, step), inputs, open_axes, ["logits", *(f"present.{name}" for name in cached)])


def detr() -> Export:
    model = hf.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    module = Calling(model, lambda model, image: model(image)[:2])
    open_axes = {"image": {0: "batch", 2: "height", 3: "width"}}
    return Export(module, {"image": torch.randn(2, 3, 320, 448)}, open_axes, ["logits", "boxes"])


MODELS = {"distilbert": distilbert, "gpt2": gpt2, "detr": detr}


def write(folder: Path, name: str) -> None:
    module, inputs, open_axes, outputs = MODELS[name]()
    shapes = [dict.fromkeys(open_axes[key], torch.export.Dim.DYNAMIC) for key in inputs]
    exporters = {
        "script": {"dynamo": False, "opset_version": 17, "dynamic_axes": open_axes},
        "dynamo": {"dynamo": True, "dynamic_shapes": (tuple(shapes),), "verbose": False},
    }
    for exporter, options in exporters.items():
        if not (path := folder / f"{name}_{exporter}.onnx").exists():
            example = tuple(inputs.values())
            torch.onnx.export(module.eval(), example, path, input_names=[*inputs], output_names=outputs, **options)
            print(path)


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or MODELS:
        torch.manual_seed(0)
        write(folder, name)


if __name__ == "__main__":
    main()
