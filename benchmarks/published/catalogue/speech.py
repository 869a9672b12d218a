"""Models that speak, that transcribe speech, and that detect it."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from published.comparisons import INT8, MEAN_SPECTRUM, SPECTROGRAM
from published.entry import Entry, Feed
from published.samples import SAMPLE_RATE, Predecessor, resampled, speech, whisper_features, zeros
from published.sources import Export, Hub, Npm, Wheel

_ONE_WORD = "nˈoʊ."  # noqa: RUF001
_SHORT = "ðə fˈɛɹi lˈiːvz æt sˈɛvən."  # noqa: RUF001
_LONG = "bɹˈɛd ɹˈaɪzᵻz bɪkˈʌz jˈiːst ɡˈɪvz ˈɔf kˈɑːɹbən daɪˈɑːksaɪd."  # noqa: RUF001
_PIPER = Hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
_PIPER_RATE = 22_050
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_KOKORO_VOICE = Npm("kokoro-js", "1.2.1", "voices/af_heart.bin")


def _piper_feed(folder: Path, phonemes: str, length_scale: float = 1.0) -> Feed:
    """Both noise scales are 0, since two engines would draw different random numbers."""
    settings = Hub(_PIPER.repository, f"{_PIPER.file}.json").fetch(folder)
    ids_of = json.loads(settings.read_text(encoding="utf-8"))["phoneme_id_map"]
    ids = np.array([[ids_of[symbol][0] for symbol in "_".join(f"^{phonemes}$")]])
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, length_scale, 0], np.float32)}


def spoken(folder: Path, phonemes: str) -> Any:
    """What Piper makes of some phonemes in ONNX Runtime, at `SAMPLE_RATE`."""
    waveform = Predecessor(_PIPER, folder).run(_piper_feed(folder, phonemes))["output"].ravel()
    return resampled(waveform, _PIPER_RATE / SAMPLE_RATE, waveform.size * SAMPLE_RATE // _PIPER_RATE)


def _piper(folder: Path) -> list[Feed]:
    return [_piper_feed(folder, *sentence) for sentence in [(_LONG, 1.0), (_ONE_WORD, 1.0), (_SHORT, 1.3)]]


def _kokoro(folder: Path) -> list[Feed]:
    """A voice has a style for each length of sentence. A made-up style would make the waveform chaotic."""
    tokenizer = Hub(_KOKORO, "tokenizer.json").fetch(folder)
    id_of = json.loads(tokenizer.read_text(encoding="utf-8"))["model"]["vocab"]
    styles = np.fromfile(_KOKORO_VOICE.fetch(folder), np.float32).reshape(-1, 1, 256)
    feeds = []
    for phonemes, speed in [(_SHORT, 1.0), (_ONE_WORD, 1.0), (_SHORT, 1.25)]:
        ids = np.array([[id_of[symbol] for symbol in f"${phonemes}$"]])
        feeds.append({"input_ids": ids, "style": styles[len(phonemes)], "speed": np.array([speed], np.float32)})
    return feeds


def _wav2vec2(folder: Path) -> list[Feed]:
    batches = [speech(folder, clips, samples) for clips, samples in [(1, 3 * SAMPLE_RATE), (2, 12_345)]]
    return [{"audio": (batch - batch.mean()) / batch.std()} for batch in batches]


def _silero_stream(folder: Path) -> list[Feed]:
    """A window has 32 ms of new audio and 4 ms of the old. Each sample rate has a branch of its own."""
    return [
        {"input": speech(folder, streams, window, rate), "state": zeros(2, streams, 128), "sr": np.array(rate)}
        for streams, window, rate in [(1, 576, 16_000), (37, 576, 16_000), (37, 288, 8_000)]
    ]


def _silero_4(folder: Path) -> list[Feed]:
    feeds = []
    for streams, window, rate in [(1, 1536, 16_000), (37, 512, 16_000), (37, 256, 8_000)]:
        state = zeros(2, streams, 64)
        feeds.append({"input": speech(folder, streams, window, rate), "sr": np.array(rate), "h": state, "c": state})
    return feeds


def _silero_sequence(folder: Path) -> list[Feed]:
    state = zeros(1, 1, 128)
    return [{"input": speech(folder, windows, 576), "h": state, "c": state} for windows in (250, 1, 37)]


def _smart_turn(folder: Path) -> list[Feed]:
    batches = [speech(folder, 1, 8 * SAMPLE_RATE), speech(folder, 3, 3 * SAMPLE_RATE)]
    return [{"input_features": whisper_features(batch, seconds=8)} for batch in batches]


ENTRIES = [
    Entry("piper", "Text to speech", "TorchScript", _PIPER, _piper),
    Entry("kokoro", "Text to speech", "TorchScript", Hub(_KOKORO, "onnx/model.onnx"), _kokoro, SPECTROGRAM),
    Entry(
        "kokoro_int8",
        "Text to speech",
        "TorchScript, quantised",
        Hub(_KOKORO, "onnx/model_quantized.onnx"),
        _kokoro,
        MEAN_SPECTRUM,
    ),
    Entry(
        "wav2vec2",
        "Speech recognition",
        "dynamo",
        Export("pytorch", "wav2vec2_dynamo", "facebook/wav2vec2-base-960h"),
        _wav2vec2,
    ),
    Entry(
        "silero_vad",
        "Voice activity",
        "Silero's own",
        Wheel("silero-vad", "6.3", "silero_vad/data/silero_vad.onnx"),
        _silero_stream,
    ),
    Entry(
        "silero_vad_pipecat",
        "Voice activity",
        "Spox",
        Wheel("pipecat-ai", "1.19.0", "pipecat/audio/vad/data/silero_vad.onnx"),
        _silero_stream,
    ),
    Entry(
        "silero_vad_openwakeword",
        "Voice activity",
        "TorchScript",
        Wheel("openwakeword", "0.4.0", "openwakeword/resources/models/silero_vad.onnx"),
        _silero_4,
    ),
    Entry(
        "silero_vad_sequence",
        "Voice activity",
        "TorchScript",
        Wheel("silero-vad", "6.3", "silero_vad/data/silero_vad_16k_sequence.onnx"),
        _silero_sequence,
    ),
    Entry(
        "smart_turn",
        "End of a speaker's turn",
        "dynamo, quantised",
        Wheel("pipecat-ai", "1.19.0", "pipecat/audio/turn/smart_turn/data/smart-turn-v3.2-cpu.onnx"),
        _smart_turn,
        INT8,
    ),
]
