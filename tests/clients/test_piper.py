import numpy as np
from piper import PiperVoice, SynthesisConfig

from support import distance


def test_it_speaks_sentences_of_several_lengths_with_one_compile(on_both, piper_voice, cache_dir):
    def speak():
        voice = PiperVoice.load(piper_voice)
        without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
        first = [*voice.synthesize("Hello there.", without_noise)]
        entries = set(cache_dir.iterdir())
        later = [*voice.synthesize("This sentence is a little longer. Hi.", without_noise)]
        assert set(cache_dir.iterdir()) == entries
        return [chunk.audio_float_array for chunk in first + later]

    got, want = on_both(speak, piper_voice.name)
    assert [*map(len, got)] == [*map(len, want)]
    assert len(got) == 3
    assert distance(np.concatenate(got), np.concatenate(want)) < 1e-3
