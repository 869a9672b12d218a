"""Write models of other families than the five main ones as ONNX files. Usage: export_families.py DIR [NAME...]

Needs torch, transformers, diffusers and onnx; export_keras.py adds TensorFlow's. The weights are seeded.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import nn

from export_models import IMAGE, FirstOutput, calibrated, seeded


class Joined(nn.Module):  # type: ignore[misc]
    """Several branches on one input, their results joined by `join`, or else along the channels."""

    def __init__(self, *branches: Any, join: Callable[[list[Any]], Any] = lambda parts: torch.cat(parts, 1)) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.join = join

    def forward(self, x: Any) -> Any:
        return self.join([branch(x) for branch in self.branches])


def residual(*layers: Any) -> Any:
    return Joined(nn.Identity(), nn.Sequential(*layers), join=lambda parts: parts[0] + parts[1])


def unit(channels: int, filters: int, window: int, stride: int = 1, activation: Any = nn.ReLU, groups: int = 1) -> Any:
    conv = nn.Conv2d(channels, filters, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), activation())


def efficientnet_b0() -> Any:
    model = seeded(
        hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, num_labels=1000)
    )
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)  # OpenVINO refuses the original, a window larger than the map.
    return model


def resnext26() -> Any:
    """32 groups, of 4 channels in the first stage."""
    layers = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, stride in ((128, 1), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1), (1024, 2), (1024, 1)):
        body = [unit(channels, width, 1), unit(width, width, 3, stride, groups=32), unit(width, 2 * width, 1)[:2]]
        skip = nn.Identity() if channels == 2 * width else unit(channels, 2 * width, 1, stride)[:2]
        layers += [Joined(skip, nn.Sequential(*body), join=lambda parts: parts[0] + parts[1]), nn.ReLU()]
        channels = 2 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class Shuffled(nn.Module):  # type: ignore[misc]
    """ShuffleNetV2's unit."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        half = filters // 2
        self.stride = 1 if channels == filters else 2
        self.left = nn.Sequential(unit(channels, channels, 3, 2, nn.Identity, channels), unit(channels, half, 1))
        first = unit(half if self.stride == 1 else channels, half, 1)
        self.right = nn.Sequential(first, unit(half, half, 3, self.stride, nn.Identity, half), unit(half, half, 1))

    def forward(self, x: Any) -> Any:
        a, b = x.chunk(2, 1) if self.stride == 1 else (self.left(x), x)
        x = torch.cat([a, self.right(b)], 1)
        return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def shufflenet() -> Any:
    widths = [24, *[116] * 4, *[232] * 8, *[464] * 4]
    head = [unit(464, 1024, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1024, 1000)]
    return nn.Sequential(unit(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1), *map(Shuffled, widths, widths[1:]), *head)


def densenet121() -> Any:
    def step(channels: int, filters: int, window: int) -> list[Any]:
        return [nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, filters, window, 1, window // 2, bias=False)]

    layers = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    width = 64
    for depth in (6, 12, 24, 16):
        for _ in range(depth):
            layers.append(Joined(nn.Identity(), nn.Sequential(*step(width, 128, 1), *step(128, 32, 3))))
            width += 32
        if depth != 16:
            layers += [*step(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
    head = [nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]
    return nn.Sequential(*layers, *head)


def unet() -> Any:
    def pair(channels: int, filters: int) -> Any:
        return nn.Sequential(unit(channels, filters, 3), unit(filters, filters, 3))

    inner = pair(128, 128)
    for width in (128, 64, 32, 16):
        lower = [nn.MaxPool2d(2), inner, nn.Upsample(scale_factor=2, mode="bilinear")]
        first = pair(width // 2 if width > 16 else 3, width)
        inner = nn.Sequential(first, Joined(nn.Identity(), nn.Sequential(*lower)), pair(2 * width, max(width // 2, 16)))
    return nn.Sequential(inner, nn.Conv2d(16, 2, 1))


class CrossStage(nn.Module):  # type: ignore[misc]
    """YOLOv8's C2f block."""

    def __init__(self, channels: int, filters: int, depth: int = 1) -> None:
        super().__init__()
        half = filters // 2
        self.first, self.last = silu(channels, filters, 1), silu((2 + depth) * half, filters, 1)
        self.steps = nn.ModuleList(residual(silu(half, half, 3), silu(half, half, 3)) for _ in range(depth))

    def forward(self, x: Any) -> Any:
        x = self.first(x)
        parts = list(x.split(int(x.shape[1]) // 2, 1))
        for step in self.steps:
            parts.append(step(parts[-1]))
        return self.last(torch.cat(parts, 1))


def silu(channels: int, filters: int, window: int, stride: int = 1) -> Any:
    return unit(channels, filters, window, stride, nn.SiLU)


def yolo() -> Any:
    """YOLOv8n's backbone and the upward half of its neck, with one head."""

    def down(channels: int, depth: int) -> list[Any]:
        return [silu(channels, 2 * channels, 3, 2), CrossStage(2 * channels, 2 * channels, depth)]

    def up(*lower: Any) -> Any:
        return Joined(nn.Sequential(*lower, nn.Upsample(scale_factor=2)), nn.Identity())

    pools = nn.MaxPool2d(5, 1, 2)
    for _ in range(2):
        pools = nn.Sequential(nn.MaxPool2d(5, 1, 2), Joined(nn.Identity(), pools))
    deepest = up(*down(128, 1), silu(256, 128, 1), Joined(nn.Identity(), pools), silu(512, 256, 1))
    neck = [up(*down(64, 2), deepest, CrossStage(384, 128)), CrossStage(192, 64)]
    head = [silu(64, 80, 3), silu(80, 80, 3), nn.Conv2d(80, 84, 1), nn.Flatten(2), nn.Sigmoid()]
    return nn.Sequential(silu(3, 16, 3, 2), *down(16, 1), *down(32, 2), *neck, *head)


def dcgan() -> Any:
    layers = [nn.ConvTranspose2d(100, 512, 4, bias=False)]
    for channels, filters in ((512, 256), (256, 128), (128, 64), (64, 3)):
        layers += [nn.BatchNorm2d(channels), nn.ReLU(), nn.ConvTranspose2d(channels, filters, 4, 2, 1, bias=False)]
    return nn.Sequential(*layers, nn.Tanh())


def vae() -> Any:
    """Stable Diffusion's decoder, narrower."""
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 3, (64, 128, 256), layers_per_block=1)


def style() -> Any:
    """Johnson's network for style transfer, as PyTorch's examples have it."""

    def conv(channels: int, filters: int, window: int, stride: int = 1) -> list[Any]:
        layer = nn.Conv2d(channels, filters, window, stride)
        return [nn.ReflectionPad2d(window // 2), layer, nn.InstanceNorm2d(filters, affine=True), nn.ReLU()]

    layers = [*conv(3, 32, 9), *conv(32, 64, 3, 2), *conv(64, 128, 3, 2)]
    layers += [residual(*conv(128, 128, 3), *conv(128, 128, 3)[:3]) for _ in range(5)]
    for channels in (128, 64):
        layers += [nn.Upsample(scale_factor=2), *conv(channels, channels // 2, 3)]
    return nn.Sequential(*layers, *conv(32, 3, 9)[:2])


def vocoder() -> Any:
    """HiFi-GAN: transposed and dilated convolutions in one dimension."""
    return hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(upsample_initial_channel=256, initializer_range=0.05))


def whisper() -> Any:
    """The encoder of Whisper tiny."""
    return hf.AutoModel.from_config(hf.WhisperConfig(), attn_implementation="eager").encoder


def wav2vec2() -> Any:
    """The base model, with four of its twelve layers."""
    return hf.AutoModel.from_config(hf.Wav2Vec2Config(num_hidden_layers=4), attn_implementation="eager")


REGNET_Y = {"depths": [1, 2, 4, 2], "hidden_sizes": [48, 104, 208, 440], "groups_width": 8}
SMALL = (1, 3, 128, 128)
LATENT = (1, 100, 1, 1)
FAMILIES: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "efficientnet": (efficientnet_b0, IMAGE),
    "regnet": (lambda: seeded(hf.RegNetConfig(**REGNET_Y, num_labels=1000)), IMAGE),
    "convnext": (lambda: seeded(hf.ConvNextConfig(depths=[2, 2, 4, 2], num_labels=1000)), IMAGE),
    "resnext": (lambda: calibrated(resnext26(), IMAGE), IMAGE),
    "densenet": (lambda: calibrated(densenet121(), IMAGE), IMAGE),
    "shufflenet": (lambda: calibrated(shufflenet(), IMAGE), IMAGE),
    "unet": (lambda: calibrated(unet(), SMALL), (1, 3, 256, 256)),
    "yolo": (lambda: calibrated(yolo(), SMALL), (1, 3, 320, 320)),
    "whisper": (whisper, (1, 80, 3000)),
    "wav2vec2": (wav2vec2, (1, 32000)),
    "vocoder": (vocoder, (1, 32, 80)),
    "dcgan": (lambda: calibrated(dcgan(), LATENT), LATENT),
    "vae": (vae, (1, 4, 24, 24)),
    "style": (style, (1, 3, 160, 160)),
}


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or FAMILIES:
        if not (path := folder / f"{name}.onnx").exists():
            torch.manual_seed(0)
            build, shape = FAMILIES[name]
            model = FirstOutput(build()).eval()
            example = (torch.randn(shape),)
            torch.onnx.export(
                model, example, str(path), input_names=["x"], output_names=["y"], opset_version=17, dynamo=False
            )
        print(name, path.stat().st_size)


if __name__ == "__main__":
    main()
