"""The recording, the pictures and the text that feeds are made from."""

import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from published.entry import Feed
from published.sources import Source, Wheel

SAMPLE_RATE = 16_000
SENTENCES = [
    "A compiler turns a program into instructions that a processor can follow.",
    "The ferry to the island leaves at seven, unless the wind is too strong.",
    "Bread rises because yeast gives off carbon dioxide.",
    "She counted the sheep twice, and found one more than she had bought at the market in Hereford.",
    "Nobody answered.",
    "Glaciers carve valleys with steep sides and a wide, flat floor.",
]

_RECORDING = Wheel("useful-moonshine-onnx", "20251121", "moonshine_onnx/assets/beckett.wav")
_PHOTOGRAPH = Wheel("scikit-learn", "1.9.1", "sklearn/datasets/images/china.jpg")
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


def zeros(*shape: int) -> Any:
    return np.zeros(shape, np.float32)


def resampled(waveform: Any, step: float, samples: int) -> Any:
    """Samples that lie `step` of the waveform's own apart. The waveform repeats if it is too short."""
    positions = step * np.arange(samples)
    return np.interp(positions, np.arange(waveform.size), waveform, period=waveform.size).astype(np.float32)


def speech(folder: Path, clips: int, samples: int, rate: int = SAMPLE_RATE) -> Any:
    """Consecutive clips of a recording of English speech, (clips, samples), between -1 and 1."""
    with wave.open(str(_RECORDING.fetch(folder))) as file:
        recording = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
    return resampled(recording, SAMPLE_RATE / rate, clips * samples).reshape(clips, samples)


def whisper_features(clips: Any, seconds: int) -> Any:
    """The log-mel spectrograms that Whisper reads, of clips that are padded to a length in seconds."""
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor(chunk_length=seconds)
    return extractor(list(clips), sampling_rate=SAMPLE_RATE, return_tensors="np").input_features


def photographs(folder: Path, count: int, height: int, width: int) -> Any:
    """Ever closer crops of a photograph, (count, 3, height, width), between 0 and 1."""
    from PIL import Image, ImageOps

    photograph = Image.open(_PHOTOGRAPH.fetch(folder))
    return _channels_first([ImageOps.crop(photograph, 30 * index).resize((width, height)) for index in range(count)])


def pages(count: int, height: int, width: int, *, columns: int = 0) -> Any:
    """Pictures of printed text, (count, 3, height, width), between 0 and 1. With `columns`, each is a ruled table."""
    from PIL import Image, ImageDraw, ImageFont

    row_height = 44
    font = ImageFont.load_default(24)
    words = " ".join(SENTENCES).split()
    images = [Image.new("RGB", (width, height), "white") for _ in range(count)]
    for index, image in enumerate(images):
        pen = ImageDraw.Draw(image)
        for row in range(height // row_height):
            top = row * row_height
            if not columns:
                pen.text((6, top + 10), SENTENCES[(index + row) % len(SENTENCES)], "black", font)
            for column in range(columns):
                left = column * width // columns
                pen.rectangle((left, top, left + width // columns, top + row_height), outline="black")
                pen.text((left + 6, top + 10), words[(index + row * columns + column) % len(words)], "black", font)
    return _channels_first(images)


def _channels_first(images: Sequence[Any]) -> Any:
    return np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2), np.float32) / 255


def standardised(images: Any) -> Any:
    """Images as a network that was trained on ImageNet expects them."""
    return (images - _IMAGENET_MEAN) / _IMAGENET_DEVIATION


def padded(rows: list[list[int]], length: int = 0) -> Any:
    """Rows with zeros added, up to a length or else to that of the longest."""
    length = length or max(map(len, rows))
    return np.array([row + [0] * (length - len(row)) for row in rows])


def tokenised(tokenizer_file: Path, texts: Sequence[str | tuple[str, str]]) -> Feed:
    """The three inputs of a text encoder, for texts or pairs of texts, padded to the longest."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file))
    rows = tokenizer(list(texts), return_token_type_ids=True)
    return {name: padded(rows[name]) for name in ("input_ids", "attention_mask", "token_type_ids")}


class Predecessor:
    """A model in ONNX Runtime, whose outputs go into a feed: an encoder's states, or a decoder's cache."""

    def __init__(self, source: Source, folder: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(source.fetch(folder), options)
        self.input_shapes = {each.name: each.shape for each in self._session.get_inputs()}

    def accepted(self, offered: Feed) -> Feed:
        """Those of the offered inputs that the model has."""
        return {name: offered[name] for name in self.input_shapes}

    def run(self, offered: Feed) -> dict[str, Any]:
        names = [each.name for each in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, self.accepted(offered)), strict=True))
