import numpy as np
import pytest
import torch
from piper import PiperVoice, SynthesisConfig
from scipy.signal import resample_poly
from silero_vad import get_speech_timestamps, load_silero_vad


@pytest.mark.parametrize("rate", [16000, 8000])
def test_it_finds_two_sentences_between_silences(on_both, piper_voice, rate):
    voice = PiperVoice.load(piper_voice)
    chunks = voice.synthesize("Good morning to you. It is a fine day.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
    parts = [part for chunk in chunks for part in (chunk.audio_float_array, np.zeros(chunk.sample_rate))]
    audio = torch.tensor(resample_poly(np.concatenate(parts), rate, voice.config.sample_rate), dtype=torch.float32)

    def listen():
        model = load_silero_vad(onnx=True)
        return get_speech_timestamps(audio, model, sampling_rate=rate), model.audio_forward(audio, rate)

    (spans, probabilities), (their_spans, their_probabilities) = on_both(listen, "silero_vad.onnx")
    assert spans == their_spans
    assert len(spans) == 2
    np.testing.assert_allclose(probabilities, their_probabilities, atol=1e-4)
