"""Decoders that generate tokens with a key-value cache, and their encoders."""

from pathlib import Path
from typing import Any

import numpy as np

from published.entry import Entry, Feed
from published.samples import SAMPLE_RATE, SENTENCES, Predecessor, speech, tokenised, whisper_features, zeros
from published.sources import Export, Hub

WHISPER = "openai/whisper-tiny"
T5 = "google-t5/t5-small"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_WHISPER_ENCODER = Export("optimum", "whisper", WHISPER, "encoder_model.onnx")
_WHISPER_DECODER = Export("optimum", "whisper", WHISPER, "decoder_model_merged.onnx")
_T5_ENCODER = Export("optimum", "t5", T5, "encoder_model.onnx")
_T5_DECODER = Export("optimum", "t5", T5, "decoder_model_merged.onnx")
_SMOLLM2 = Export("optimum", "smollm2", SMOLLM2, "model.onnx")
_TRANSCRIBE_ENGLISH = [50258, 50259, 50359, 50363]
"""Whisper's prompt for English text with no timestamps."""


def _greedy_steps(source: Export, folder: Path, prompt: Any, context: Feed) -> list[Feed]:
    """The feeds of a decoder's first three steps, the latest first. `context` has the inputs that never change."""
    decoder = Predecessor(source, folder)
    batch = len(prompt)
    cache = {
        name: zeros(batch, shape[1], 0, shape[3])
        for name, shape in decoder.input_shapes.items()
        if name.startswith("past_key_values.")
    }
    feeds: list[Feed] = []
    tokens = prompt
    seen = 0
    for _ in range(3):
        positions = np.arange(seen, seen + tokens.shape[1])
        step = {
            "input_ids": tokens,
            "attention_mask": np.ones((batch, positions[-1] + 1), np.int64),
            "position_ids": np.tile(positions, (batch, 1)),
            "cache_position": positions,
            "use_cache_branch": np.array([seen > 0]),
        }
        feeds.insert(0, decoder.accepted(step | cache | context))
        outputs = decoder.run(feeds[0])
        for name in cache:
            # Only the first step works out the keys and values of the encoder's states.
            if seen == 0 or ".encoder." not in name:
                cache[name] = outputs[name.replace("past_key_values", "present")]
        seen += tokens.shape[1]
        tokens = outputs["logits"][:, -1:].argmax(-1)
    return feeds


def _whisper_encoder(folder: Path) -> list[Feed]:
    return [{"input_features": whisper_features(speech(folder, 1, 9 * SAMPLE_RATE), seconds=30)}]


def _whisper_decoder(folder: Path) -> list[Feed]:
    states = Predecessor(_WHISPER_ENCODER, folder).run(_whisper_encoder(folder)[0])["last_hidden_state"]
    return _greedy_steps(_WHISPER_DECODER, folder, np.array([_TRANSCRIBE_ENGLISH]), {"encoder_hidden_states": states})


def _t5_encoder(folder: Path) -> list[Feed]:
    tokenizer = Hub(T5, "tokenizer.json").fetch(folder)
    tasks = [f"translate English to French: {sentence}" for sentence in SENTENCES]
    batches = [tokenised(tokenizer, texts) for texts in (tasks[:1], tasks[2:5])]
    return [{name: batch[name] for name in ("input_ids", "attention_mask")} for batch in batches]


def _t5_decoder(folder: Path) -> list[Feed]:
    encoder = Predecessor(_T5_ENCODER, folder)
    feeds = []
    for texts in _t5_encoder(folder):
        states = encoder.run(texts)["last_hidden_state"]
        context = {"encoder_hidden_states": states, "encoder_attention_mask": texts["attention_mask"]}
        feeds += _greedy_steps(_T5_DECODER, folder, np.zeros((len(states), 1), np.int64), context)
    return feeds


def _smollm2(folder: Path) -> list[Feed]:
    chat = "<|im_start|>user\nExplain why bread rises.<|im_end|>\n<|im_start|>assistant\n"
    prompt = tokenised(Hub(SMOLLM2, "tokenizer.json").fetch(folder), [chat])["input_ids"]
    return _greedy_steps(_SMOLLM2, folder, prompt, {})


ENTRIES = [
    Entry("whisper_encoder", "Speech recognition", "Optimum", _WHISPER_ENCODER, _whisper_encoder),
    Entry("whisper_decoder_merged", "Speech recognition", "Optimum", _WHISPER_DECODER, _whisper_decoder),
    Entry("t5_encoder", "Translation", "Optimum", _T5_ENCODER, _t5_encoder),
    Entry("t5_decoder_merged", "Translation", "Optimum", _T5_DECODER, _t5_decoder),
    Entry("smollm2", "Chat", "Optimum", _SMOLLM2, _smollm2),
]
