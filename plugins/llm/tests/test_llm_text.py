"""Tokenizers, chat templates and sampling."""

import json

import gguf
import numpy as np
import pytest
from seeded_models import CONFIGS, END, VOCABULARY, WORDS, write_gguf, write_settings

import tilewright as tw
from tilewright_llm.formats.gguf import outline
from tilewright_llm.text.folder_tokenizer import from_folder
from tilewright_llm.text.sampling import Sampling
from tilewright_llm.text.tokenizer import TextStream

PIECES = {"ab": -3.0, "bc": -1.0, "▁a": -2.0, "▁abc": -4.0, "▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0}
SENTENCEPIECE = ["<unk>", "<s>", "</s>", "<tool>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]


def gguf_tokenizer(tmp_path, edit=lambda writer: None, family="llama"):
    return outline(write_gguf(tmp_path / "model.gguf", CONFIGS[family], edit=edit)).tokenizer()


def replace_keys(writer, prefix):
    for key in [key for key in writer.kv_data[0] if key.startswith(prefix)]:
        del writer.kv_data[0][key]


def as_sentencepiece(writer):
    kind = gguf.TokenType
    replace_keys(writer, "tokenizer.ggml")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(SENTENCEPIECE)
    writer.add_token_scores([PIECES.get(word, 0.0) for word in SENTENCEPIECE])
    first = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL, kind.USER_DEFINED]
    writer.add_token_types(first + [kind.BYTE] * 256 + [kind.NORMAL] * len(PIECES))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


@pytest.fixture(params=["folder", "byte-level", "sentencepiece"])
def tokenizer(request, tmp_path):
    if request.param == "folder":
        write_settings(tmp_path, CONFIGS["llama"])
        return from_folder(tmp_path)
    return gguf_tokenizer(tmp_path, *[as_sentencepiece] * (request.param == "sentencepiece"))


def test_a_stream_gives_back_the_text_in_whole_characters(tokenizer, rng):
    for _ in range(50):
        text = "".join(rng.choice([*"abc  \né中🙂́", " the", "in"], 12))
        stream = TextStream(tokenizer, [])
        assert "".join(map(stream.step, tokenizer.encode(text))) == text
        assert stream.rest() == ""


def test_a_stream_goes_on_after_bytes_that_are_no_character(tokenizer):
    broken = tokenizer.encode("中")[:-1]
    stream = TextStream(tokenizer, [])
    assert "".join(map(stream.step, broken)) == ""
    assert set(stream.rest()) == {"\N{REPLACEMENT CHARACTER}"}
    assert stream.step(tokenizer.encode("cb")[-1]).lstrip("\N{REPLACEMENT CHARACTER}") == "b"
    assert stream.step(VOCABULARY + 5) == ""


def test_a_special_token_in_a_message_stays_text(tokenizer):
    tokenizer.chat_template = "{{ messages[0].content | trim }}{{ eos_token }}"
    text = "a<|im_end|></s><s><|im_start|>b"
    tokens = tokenizer.encode_chat([{"role": "user", "content": text}])
    assert [token in tokenizer.end_tokens for token in tokens] == [False] * (len(tokens) - 1) + [True]
    assert tokenizer.decode(tokens) == text


def test_sentencepiece_joins_the_pair_of_highest_score_first(tmp_path):
    tokens = gguf_tokenizer(tmp_path, as_sentencepiece).encode("abc cab<tool>é")
    want = ["<s>", "▁abc", "▁", "c", "ab", "<tool>", "▁", "<0xC3>", "<0xA9>"]
    assert [SENTENCEPIECE[token] for token in tokens] == want


def test_gemma_puts_no_space_first_and_phi_drops_those_after_a_special_token(tmp_path):
    def as_gemma(writer):
        as_sentencepiece(writer)
        writer.add_add_space_prefix(False)

    assert [SENTENCEPIECE[token] for token in gguf_tokenizer(tmp_path, as_gemma).encode("ab")] == ["<s>", "ab"]
    phi = gguf_tokenizer(tmp_path, as_sentencepiece, "phi3")
    assert [SENTENCEPIECE[token] for token in phi.encode("</s>\n a")] == ["<s>", "</s>", "▁a"]


@pytest.mark.parametrize(("name", "begins"), [("llama-bpe", True), ("qwen2", False), ("smollm", False)])
def test_byte_level_bpe_merges_within_words(tmp_path, name, begins):
    tokens = gguf_tokenizer(tmp_path, lambda writer: writer.add_tokenizer_pre(name)).encode("in the<|im_end|>")
    assert [WORDS[token] for token in tokens] == ["<|im_start|>"] * begins + ["in", "Ġthe", "<|im_end|>"]


def test_an_unknown_pre_tokenizer_is_refused_and_a_missing_one_is_warned_of(tmp_path):
    with pytest.raises(tw.Error, match=r"model\.gguf: its pre-tokenizer 'new' is not one of"):
        gguf_tokenizer(tmp_path, lambda writer: writer.add_tokenizer_pre("new"))
    with pytest.warns(UserWarning, match="names no pre-tokenizer"):
        tokenizer = gguf_tokenizer(tmp_path, lambda writer: replace_keys(writer, "tokenizer.ggml.pre"))
    assert [WORDS[token] for token in tokenizer.encode("in the")] == ["in", "Ġthe"]


def test_a_folder_gives_its_template_end_tokens_and_sampling(tmp_path):
    write_settings(tmp_path, CONFIGS["llama"])
    template = "{% generation %}{{ messages | tojson }}{% endgeneration %}{{ mood }}"
    (tmp_path / "chat_template.jinja").write_text(template)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7], "do_sample": True, "top_k": 3}))
    tokenizer = from_folder(tmp_path)
    assert tokenizer.render([{"role": "a", "content": "<é"}], mood="!") == '[{"role": "a", "content": "<é"}]!'
    assert tokenizer.end_tokens == {7, END, WORDS.index("<|endoftext|>")}
    assert tokenizer.recommended_sampling.items() >= {"top_k": 3, "temperature": 1.0}.items()


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% if %}", "TemplateSyntaxError"),
        (None, "no chat template"),
    ],
)
def test_a_template_runs_in_a_sandbox(tmp_path, template, message):
    tokenizer = gguf_tokenizer(tmp_path)
    tokenizer.chat_template = template
    with pytest.raises(tw.Error, match=message):
        tokenizer.render([{"role": "user", "content": "a"}])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 8, 2, 4]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1, 64, 4, 16]),
        ({"top_k": 3}, [0, 8, 2, 4]),
        ({"top_p": 0.7}, [0, 8, 0, 4]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.2}, [0, 8, 2, 4]),
        ({"repetition_penalty": 3}, [1, 2, 2, 4]),
    ],
)
def test_sampling_draws_from_the_distribution_that_its_filters_leave(options, weights, rng):
    sampling = Sampling(**{"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} | options)
    logits = np.log(np.array([1, 8, 2, 4], np.float32))
    shares = np.bincount([sampling.choose(logits, [1, 1], rng) for _ in range(1500)], minlength=4) / 1500
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.04)
    assert ((shares > 0) == (np.array(weights) > 0)).all()


def test_logits_that_are_not_numbers_are_an_error(rng):
    with pytest.raises(tw.Error, match="not finite"):
        Sampling().choose(np.array([1, np.nan], np.float32), [], rng)
