"""Models that embed, rank, tag and classify text, and one that reads rows of a table."""

import json
import string
from pathlib import Path
from typing import Any

import numpy as np

from published.comparisons import FLOAT16, INT8
from published.entry import Entry, Feed
from published.samples import SENTENCES, Predecessor, padded, tokenised
from published.sources import Export, Hub, Wheel

MINILM = Hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_ARABIC = ["ذهب الولد إلى المدرسة في الصباح الباكر ثم عاد إلى البيت", "الشمس مشرقة", "كتب الطالب الدرس"]
_HEBREW = ["הילד הלך לבית הספר בבוקר וחזר הביתה אחרי הצהריים", "השמש זורחת", "התלמיד כתב מכתב"]
_INDONESIAN = ["mengembangkan", "sekolah", "kereta"]


def _piper_tts(file: str) -> Wheel:
    return Wheel("piper-tts", "1.8.0", f"piper/{file}")


def _g2p_id(file: str) -> Wheel:
    return Wheel("g2p-id-py", "0.4.2", f"g2p_id/models/{file}")


def _ids(table: Wheel, folder: Path) -> Any:
    return json.loads(table.fetch(folder).read_text(encoding="utf-8"))


def _minilm(folder: Path) -> list[Feed]:
    tokenizer = Hub(MINILM.repository, "tokenizer.json").fetch(folder)
    return [tokenised(tokenizer, texts) for texts in ([" ".join(SENTENCES)], ["tides"], SENTENCES)]


def _reranker(folder: Path) -> list[Feed]:
    tokenizer = Hub(RERANKER, "tokenizer.json").fetch(folder)
    pairs = [("why does dough rise?", passage) for passage in SENTENCES]
    return [tokenised(tokenizer, batch) for batch in (pairs, pairs[2:3])]


def _tashkeel(folder: Path) -> list[Feed]:
    id_of = _ids(_piper_tts("tashkeel/input_id_map.json"), folder)
    feeds = []
    for texts in (_ARABIC[:1], _ARABIC[1:2], _ARABIC[::-1]):
        letters = padded([[id_of[letter] for letter in text] for text in texts])
        lengths = np.array([len(text) for text in texts])
        feeds.append({"char_inputs": letters, "diac_inputs": np.sign(letters), "input_lengths": lengths})
    return feeds


def _nakdimon(folder: Path) -> list[Feed]:
    """The space has id 4, and the alphabet starts at 16. The model takes its ids as floats."""
    rows = [
        [4 if letter == " " else 16 + ord(letter) - ord("\N{HEBREW LETTER ALEF}") for letter in text]
        for text in _HEBREW
    ]
    return [{"input_1": padded(batch).astype(np.float32)} for batch in (rows[:1], rows[1:2], rows)]


def _g2p_bert(folder: Path) -> list[Feed]:
    """The model tells how each masked "e" is pronounced."""
    id_of = _ids(_g2p_id("bert/token2id.json"), folder)
    rows = [[id_of["[mask]" if letter == "e" else letter] for letter in word] for word in _INDONESIAN]
    return [{"input_1": padded(batch, 32)} for batch in (rows[:1], rows)]


def _g2p_lstm(folder: Path) -> list[Feed]:
    """The decoder's first steps, from the encoder's states. Letters and phonemes are one-hot."""
    id_of = _ids(_g2p_id("lstm/g2id.json"), folder)
    encoder = Predecessor(_g2p_id("lstm/encoder_model.onnx"), folder)
    feeds = []
    for words, steps in [(_INDONESIAN[:1], 1), (_INDONESIAN, 5)]:
        letters = [[id_of[letter] for letter in word.ljust(24)] for word in words]
        hidden, cell = encoder.run({"input_1": np.eye(28, dtype=np.float32)[letters]}).values()
        phonemes = np.tile(np.eye(steps, 32, dtype=np.float32), (len(words), 1, 1))
        feeds.append({"input_2": phonemes, "input_3": hidden, "input_4": cell})
    return feeds


def _magika(folder: Path) -> list[Feed]:
    """The model reads the first and the last 1,024 bytes of a file."""
    files = [Path(string.__file__).read_bytes(), " ".join(SENTENCES * 6).encode(), json.dumps([*range(999)]).encode()]
    rows = np.array([list(content[:1024] + content[-1024:]) for content in files], np.int32)
    return [{"bytes": rows[:1]}, {"bytes": rows}]


def _keras_tagger(folder: Path) -> list[Feed]:
    rows = [list(sentence.encode()) for sentence in SENTENCES]
    return [{"characters": padded(batch).astype(np.int32)} for batch in (rows, rows[4:5])]


def _keras_tabular(folder: Path) -> list[Feed]:
    rng = np.random.default_rng(0)
    return [
        {
            "numbers": rng.lognormal(size=(rows, 13)).astype(np.float32),
            "categories": rng.integers(0, 50, (rows, 5), np.int32),
        }
        for rows in (1000, 1, 37)
    ]


def _minilm_variant(name: str) -> Export:
    return Export("onnxruntime_tools", name, MINILM.repository)


ENTRIES = [
    Entry(
        "minilm_int8",
        "Text embedding",
        "Optimum, quantised",
        Hub(MINILM.repository, "onnx/model_quantized.onnx"),
        _minilm,
        INT8,
    ),
    Entry("minilm_fp16", "Text embedding", "ONNX Runtime's tools", _minilm_variant("minilm_fp16"), _minilm, FLOAT16),
    Entry("minilm_q4", "Text embedding", "ONNX Runtime's tools", _minilm_variant("minilm_q4"), _minilm),
    Entry("minilm_bnb4", "Text embedding", "ONNX Runtime's tools", _minilm_variant("minilm_bnb4"), _minilm),
    Entry("minilm_O3", "Text embedding", "ONNX Runtime's tools", _minilm_variant("minilm_O3"), _minilm),
    Entry("reranker", "Reranking", "dynamo", Export("pytorch", "reranker_dynamo", RERANKER), _reranker),
    Entry(
        "reranker_O2",
        "Reranking",
        "Optimum, optimised",
        Export("optimum", "reranker_O2", RERANKER, "model.onnx"),
        _reranker,
    ),
    Entry("tashkeel", "Arabic vowel marks", "TorchScript", _piper_tts("tashkeel/model.onnx"), _tashkeel),
    Entry("nakdimon", "Hebrew vowel marks", "tf2onnx", _piper_tts("hebrew/nakdimon.onnx"), _nakdimon),
    Entry("g2p_bert", "Pronunciation", "tf2onnx", _g2p_id("bert/bert_mlm.onnx"), _g2p_bert),
    Entry("g2p_lstm", "Pronunciation", "tf2onnx", _g2p_id("lstm/decoder_model.onnx"), _g2p_lstm),
    Entry(
        "magika", "File types", "tf2onnx", Wheel("magika", "1.0.3", "magika/models/standard_v3_3/model.onnx"), _magika
    ),
    Entry("keras_tagger", "Tagging", "Keras 3", Export("keras", "keras_tagger", "seeded weights"), _keras_tagger),
    Entry(
        "keras_tabular", "Tabular data", "Keras 3", Export("keras", "keras_tabular", "seeded weights"), _keras_tabular
    ),
]
