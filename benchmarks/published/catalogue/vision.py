"""Models that find objects, outlines and depth in photographs."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from published.entry import Entry, Feed
from published.samples import photographs, standardised
from published.sources import Export, Wheel

DINOV2 = "facebook/dinov2-small"


def _standardised_photographs(*sizes: tuple[int, int, int]) -> Callable[[Path], list[Feed]]:
    """One feed for each count, height and width."""
    return lambda folder: [{"image": standardised(photographs(folder, *size))} for size in sizes]


def _yolo(folder: Path) -> list[Feed]:
    return [{"images": photographs(folder, *size)} for size in [(1, 320, 320), (2, 256, 416)]]


def _one_photograph(folder: Path) -> list[Feed]:
    """A detector of torchvision's resizes and standardises its input itself."""
    return [{"image": photographs(folder, 1, height, width)[0]} for height, width in [(300, 450), (375, 281)]]


def _channels_last(folder: Path) -> list[Feed]:
    batches = [photographs(folder, *size) for size in [(1, 256, 384), (3, 72, 104)]]
    return [{"image": np.ascontiguousarray(255 * batch.transpose(0, 2, 3, 1))} for batch in batches]


ENTRIES = [
    Entry("nudenet", "Detection", "TorchScript", Wheel("nudenet", "3.4.2", "nudenet/320n.onnx"), _yolo),
    Entry(
        "faster_rcnn",
        "Detection",
        "TorchScript",
        Export("pytorch", "faster_rcnn_script", "seeded weights"),
        _one_photograph,
    ),
    Entry(
        "mask_rcnn",
        "Instance segmentation",
        "TorchScript",
        Export("pytorch", "mask_rcnn_script", "seeded weights"),
        _one_photograph,
    ),
    Entry(
        "deeplab",
        "Segmentation",
        "dynamo",
        Export("pytorch", "deeplab_dynamo", "seeded weights"),
        _standardised_photographs((1, 384, 512), (2, 201, 155)),
    ),
    Entry("keras_unet", "Segmentation", "Keras 3", Export("keras", "keras_unet", "seeded weights"), _channels_last),
    Entry(
        "depth_anything",
        "Depth",
        "dynamo",
        Export("pytorch", "depth_anything_dynamo", f"{DINOV2}, with a seeded head"),
        _standardised_photographs((1, 252, 378), (2, 154, 126)),
    ),
]
