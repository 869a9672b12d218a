"""How far a model's outputs may lie from ONNX Runtime's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import race

Outputs = Sequence[Any]

_WINDOW = 1024
_HOP = 256
_BANDS = 32
_MOST_LENGTH_CHANGE = 0.1


@dataclass(frozen=True)
class Comparison:
    distance: Callable[[Outputs, Outputs], float]
    """Takes our outputs and ONNX Runtime's, and gives the error."""
    tolerance: float
    label: str = ""
    """What the table says after the error, if that is not the plain distance between float32 results."""


def probability_distance(got: Outputs, want: Outputs) -> float:
    """The greatest absolute difference between two tensors of probabilities."""
    (ours,), (theirs,) = got, want
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or np.isnan(ours).any():
        return np.inf
    return float(np.abs(ours - theirs).max())


def _band_magnitudes(waveform: Any) -> Any:
    """The spectrogram of a waveform, (frames, bands), in bands that widen with the frequency. It has no phases."""
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel().astype(float), _WINDOW)[::_HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW))) ** 2
    starts = np.unique(np.geomspace(4, _WINDOW // 2, _BANDS, endpoint=False).astype(int))
    return np.sqrt(np.add.reduceat(power, starts, axis=1))


def spectrogram_distance(got: Outputs, want: Outputs) -> float:
    """The distance between the spectrograms of two waveforms, which must be equally long."""
    (ours,), (theirs,) = got, want
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return np.inf
    return race.distance([_band_magnitudes(ours)], [_band_magnitudes(theirs)])


def mean_spectrum_distance(got: Outputs, want: Outputs) -> float:
    """The distance between the spectra of two waveforms, averaged over time. Their lengths may differ a little."""
    (ours,), (theirs,) = got, want
    if ours.dtype != theirs.dtype or abs(ours.size - theirs.size) > _MOST_LENGTH_CHANGE * theirs.size:
        return np.inf
    return race.distance([_band_magnitudes(ours).mean(axis=0)], [_band_magnitudes(theirs).mean(axis=0)])


FLOAT32 = Comparison(race.distance, 1e-3)
PROBABILITY = Comparison(probability_distance, 1e-5, "probability")
"""For a probability that may be tiny, where ONNX Runtime's sigmoid has few correct digits."""
FLOAT16 = Comparison(race.distance, 1e-2, "float16")
INT8 = Comparison(race.distance, 0.3, "int8")
"""For a model that quantises its activations, where one value that rounds the other way changes all after it."""
SPECTROGRAM = Comparison(spectrogram_distance, 0.1, "spectrogram")
"""For a vocoder that reads the phases of frequencies which hold only rounding noise."""
MEAN_SPECTRUM = Comparison(mean_spectrum_distance, 0.15, "mean spectrum")
"""For such a vocoder in int8, where rounding also changes how long each phoneme lasts."""
