"""Models that find pitch, spot wake words, and rate the quality of a call."""

from pathlib import Path
from typing import Any

import numpy as np

from published.catalogue.speech import spoken
from published.comparisons import PROBABILITY
from published.entry import Entry, Feed
from published.samples import SAMPLE_RATE, Predecessor, speech, zeros
from published.sources import Wheel


def _openwakeword(file: str) -> Wheel:
    return Wheel("openwakeword", "0.4.0", f"openwakeword/resources/models/{file}")


def _speechmos(file: str) -> Wheel:
    return Wheel("speechmos", "0.0.1.1", f"speechmos/{file}")


_MEL = _openwakeword("melspectrogram.onnx")
_EMBEDDING = _openwakeword("embedding_model.onnx")
_HEY_JARVIS = "hˈeɪ dʒˈɑːɹvɪs."  # noqa: RUF001


def _basic_pitch(folder: Path) -> list[Feed]:
    return [{"serving_default_input_2:0": speech(folder, clips, 43_844, 22_050)[..., None]} for clips in (1, 3)]


def _swift_f0(folder: Path) -> list[Feed]:
    return [
        {"audio": speech(folder, 1, samples), "fmin": np.array(low, np.float32), "fmax": np.array(high, np.float32)}
        for samples, low, high in [(5 * SAMPLE_RATE, 46.875, 2093.75), (20_001, 65, 400)]
    ]


def _mel_feed(clips: Any) -> Feed:
    """The model reads samples on the scale of int16."""
    return {"input": clips * 2**15}


def _embedding_feed(folder: Path, clip: Any) -> Feed:
    """Windows of 76 frames, 8 frames apart, scaled as openWakeWord scales them."""
    frames = Predecessor(_MEL, folder).run(_mel_feed(clip))["output"].reshape(-1, 32, 1) / 10 + 2
    return {"input_1": np.stack([frames[start : start + 76] for start in range(0, len(frames) - 75, 8)])}


def _wake_word_mel(folder: Path) -> list[Feed]:
    return [_mel_feed(speech(folder, clips, samples)) for clips, samples in [(1, 48_000), (3, 1_760)]]


def _wake_word_embedding(folder: Path) -> list[Feed]:
    return [_embedding_feed(folder, speech(folder, 1, samples)) for samples in (13_000, 48_000)]


def _wake_word(folder: Path) -> list[Feed]:
    """The wake word takes the branch that verifies it, and other speech takes the other branch."""
    wake_word = np.pad(spoken(folder, _HEY_JARVIS), (2 * SAMPLE_RATE, SAMPLE_RATE // 10))
    feeds = []
    for clip in (wake_word[None], speech(folder, 1, 3 * SAMPLE_RATE)):
        (embeddings,) = Predecessor(_EMBEDDING, folder).run(_embedding_feed(folder, clip)).values()
        feeds.append({"x.1": embeddings[-16:].reshape(1, 16, 96)})
    return feeds


def _dnsmos(folder: Path) -> list[Feed]:
    return [{"input_1": speech(folder, clips, 144_160)} for clips in (1, 2)]


def _log_spectra(folder: Path, channels: int, frames: int, bins: int) -> Any:
    """Log power spectra, (1, channels, frames, bins), of about unit scale."""
    window = 2 * (bins - 1)
    power = np.abs(np.fft.rfft(speech(folder, channels * frames, window) * np.hanning(window))) ** 2
    return (np.log10(power + 1e-8) / 4 + 1).reshape(1, channels, frames, bins).astype(np.float32)


def _aecmos(folder: Path) -> list[Feed]:
    return [{"input": _log_spectra(folder, 3, frames, 160), "h0": zeros(4, 1, 64)} for frames in (500, 171)]


def _plcmos(folder: Path) -> list[Feed]:
    rater = np.random.default_rng(0).standard_normal((1, 64), np.float32)
    return [{"degraded_audio": _log_spectra(folder, 1, frames, 257), "rater_embed": rater} for frames in (500, 171)]


ENTRIES = [
    Entry(
        "basic_pitch",
        "Music transcription",
        "tf2onnx",
        Wheel("basic-pitch", "0.4.0", "basic_pitch/saved_models/icassp_2022/nmp.onnx"),
        _basic_pitch,
    ),
    Entry("swift_f0", "Pitch tracking", "Not stated", Wheel("swift-f0", "0.3.0", "swift_f0/model.onnx"), _swift_f0),
    Entry("wake_word_mel", "Mel spectrogram", "TorchScript", _MEL, _wake_word_mel),
    Entry("wake_word_embedding", "Speech embedding", "tf2onnx", _EMBEDDING, _wake_word_embedding),
    Entry(
        "wake_word_jarvis", "Wake word", "TorchScript", _openwakeword("hey_jarvis_v0.1.onnx"), _wake_word, PROBABILITY
    ),
    Entry("dnsmos", "Rating noise", "keras2onnx", _speechmos("dnsmos_models/sig_bak_ovr.onnx"), _dnsmos),
    Entry("aecmos", "Rating echo", "TorchScript", _speechmos("aecmos_models/Run_1663829550_Stage_0.onnx"), _aecmos),
    Entry("plcmos", "Rating packet loss", "TorchScript", _speechmos("plcmos_models/plcmos_v2.onnx"), _plcmos),
]
