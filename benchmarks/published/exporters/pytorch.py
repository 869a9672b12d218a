"""Writes models with every size open, through PyTorch's two exporters.

NAME_script goes through the TorchScript exporter, and NAME_dynamo through the dynamo exporter. DistilBERT, GPT-2 and
DETR are for `make bench-published`, and the others are for the catalogue.
"""

import functools
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
from torchvision.models import detection, segmentation

from published import exporters
from published.catalogue.text import RERANKER
from published.catalogue.vision import DINOV2
from published.sources import checkpoint

_IMAGE_AXES = {"image": {0: "batch", 2: "height", 3: "width"}}


class Recipe(NamedTuple):
    """A module, with the example inputs that it is traced on."""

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


def distilbert() -> Recipe:
    model = hf.AutoModel.from_pretrained(checkpoint("distilbert/distilbert-base-uncased"))
    inputs = {"input_ids": torch.randint(1000, 20000, (2, 9)), "attention_mask": torch.arange(18).view(2, 9) // 16 ^ 1}
    module = Calling(model, lambda model, ids, mask: model(ids, mask).last_hidden_state)
    return Recipe(module, inputs, {name: {0: "batch", 1: "sequence"} for name in inputs}, ["hidden"])


def gpt2() -> Recipe:
    """One graph for the prompt and for each token after it: the cache may be empty."""
    model = hf.AutoModelForCausalLM.from_pretrained(checkpoint("openai-community/gpt2"))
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
    return Recipe(Calling(model, step), inputs, open_axes, ["logits", *(f"present.{name}" for name in cached)])


def detr() -> Recipe:
    model = hf.AutoModelForObjectDetection.from_pretrained(checkpoint("facebook/detr-resnet-50"))
    module = Calling(model, lambda model, image: model(image)[:2])
    return Recipe(module, {"image": torch.randn(2, 3, 320, 448)}, _IMAGE_AXES, ["logits", "boxes"])


def reranker() -> Recipe:
    model = hf.AutoModelForSequenceClassification.from_pretrained(checkpoint(RERANKER))
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint(RERANKER))
    pairs = tokenizer(["a question", "another"], ["an answer", "no"], padding=True, return_tensors="pt")
    inputs = {name: pairs[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    module = Calling(model, lambda model, ids, mask, types: model(ids, mask, types).logits)
    return Recipe(module, inputs, {name: {0: "batch", 1: "sequence"} for name in inputs}, ["logits"])


def wav2vec2() -> Recipe:
    model = hf.AutoModelForCTC.from_pretrained(checkpoint("facebook/wav2vec2-base-960h"))
    module = Calling(model, lambda model, audio: model(audio).logits)
    return Recipe(module, {"audio": torch.randn(2, 8000)}, {"audio": {0: "batch", 1: "samples"}}, ["logits"])


def depth_anything() -> Recipe:
    """Depth Anything's small network, with DINOv2's trained weights in its backbone."""
    stages = [3, 6, 9, 12]
    backbone = hf.Dinov2Backbone.from_pretrained(checkpoint(DINOV2), out_indices=stages, reshape_hidden_states=False)
    model = hf.DepthAnythingForDepthEstimation(hf.DepthAnythingConfig(backbone_config=backbone.config))
    model.backbone = backbone
    for layer in [*model.neck.modules(), *model.head.modules()]:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    model.head.conv3.weight.data.abs_()  # The last ReLU would otherwise make most depths 0.
    module = Calling(model, lambda model, image: model(image).predicted_depth)
    return Recipe(module, {"image": torch.randn(2, 3, 112, 154)}, _IMAGE_AXES, ["depth"])


def _calibrate(network: Any) -> None:
    """Give each batch norm the statistics of one batch, so that seeded weights keep activations at scale."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    blotches = torch.nn.functional.interpolate(torch.randn(4, 3, 12, 12), size=(192, 192), mode="bilinear")
    with torch.no_grad():
        network.train()(2 * blotches + torch.randn_like(blotches) / 2)


def deeplab() -> Recipe:
    model = segmentation.deeplabv3_mobilenet_v3_large(weights=None, weights_backbone=None)
    _calibrate(model)
    module = Calling(model, lambda model, image: model(image)["out"])
    return Recipe(module, {"image": torch.randn(2, 3, 160, 224)}, _IMAGE_AXES, ["scores"])


def _detector(model: Any, outputs: list[str]) -> Recipe:
    """A detector of torchvision's, whose graph resizes the image and suppresses overlapping boxes."""
    _calibrate(model.backbone)
    module = Calling(model, lambda model, image: operator.itemgetter(*outputs)(model([image])[0]))
    open_axes = {"image": {1: "height", 2: "width"}} | {name: {0: "detections"} for name in outputs}
    return Recipe(module, {"image": torch.rand(3, 240, 320)}, open_axes, outputs)


def faster_rcnn() -> Recipe:
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights=None, weights_backbone=None, num_classes=4)
    return _detector(model, ["boxes", "labels", "scores"])


def mask_rcnn() -> Recipe:
    """Its graph pastes each mask into the image in a loop. It has a small backbone, and keeps few boxes."""
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d
    )
    limits = {"min_size": 256, "max_size": 448, "rpn_post_nms_top_n_test": 50, "box_detections_per_img": 8}
    return _detector(detection.MaskRCNN(backbone, num_classes=4, **limits), ["boxes", "labels", "scores", "masks"])


def _write(make_recipe: Callable[[], Recipe], exporter: str, path: Path) -> None:
    torch.manual_seed(0)
    module, inputs, open_axes, outputs = make_recipe()
    options: dict[str, Any]
    if exporter == "dynamo":
        shapes = tuple(dict.fromkeys(open_axes[name], torch.export.Dim.DYNAMIC) for name in inputs)
        options = {"dynamo": True, "dynamic_shapes": (shapes,), "verbose": False}
    else:
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": open_axes}
    torch.onnx.export(
        module.eval(), tuple(inputs.values()), path, input_names=[*inputs], output_names=outputs, **options
    )


_RECIPES = {
    "script": [distilbert, gpt2, detr, faster_rcnn, mask_rcnn],
    "dynamo": [distilbert, gpt2, detr, reranker, wav2vec2, depth_anything, deeplab],
}
WRITERS = {
    f"{recipe.__name__}_{exporter}": functools.partial(_write, recipe, exporter)
    for exporter, recipes in _RECIPES.items()
    for recipe in recipes
}

if __name__ == "__main__":
    exporters.main("pytorch", WRITERS)
