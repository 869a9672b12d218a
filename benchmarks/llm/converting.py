"""Converts a SmolLM2 checkpoint to a GGUF in float16, for llama.cpp's quantiser to start from."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import transformers


def write_float16(checkpoint: Path, path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    _add_settings(writer, config)
    _add_tokenizer(writer, checkpoint)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # A tied output layer is not among them.
        array = parameter.detach().numpy()
        if name.split(".")[-2] in ("q_proj", "k_proj"):
            array = _with_rotary_pairs_adjacent(array, config.head_dim)
        stored = array if array.ndim == 1 else array.astype(np.float16)
        writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _with_rotary_pairs_adjacent(weights: Any, head_width: int) -> Any:
    """A checkpoint rotates each row of a head's first half with one of its second, and a GGUF rotates neighbours."""
    within_head = np.stack(np.split(np.arange(head_width), 2), axis=1).ravel()
    head_starts = np.arange(0, len(weights), head_width)
    return weights[np.add.outer(head_starts, within_head).ravel()]


def _add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    numbers = range(len(tokenizer))
    control = tokenizer.added_tokens_decoder
    merges = json.loads((checkpoint / "tokenizer.json").read_text(encoding="utf-8"))["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(numbers)))
    writer.add_token_types([gguf.TokenType.CONTROL if n in control else gguf.TokenType.NORMAL for n in numbers])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
