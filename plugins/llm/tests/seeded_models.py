"""Small seeded models of each family, as Hugging Face checkpoints and as llama.cpp's converter would write them."""

import itertools
import json
import math

import gguf
import ml_dtypes
import numpy as np
import safetensors.numpy

CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = [
    *(chr(byte if byte in _PRINTABLE else 256 + _OTHERS.index(byte)) for byte in range(256)),
    *(merge.replace(" ", "") for merge in MERGES),
    *SPECIAL,
]
"""Each byte's token is its own value. The models have a few more tokens than this, as published ones do."""
END = WORDS.index("<|im_end|>")
VOCABULARY = 269
RECITED = "é中🙂 ok!"

IDS = np.random.RandomState(1).randint(0, VOCABULARY, 45)
STOPS = (1, 20, 21, 22, 44, 45)
"""The lengths after which logits are compared. The original context of the models with stretched positions is 21."""

_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 84,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "bos_token_id": END - 1,
    "eos_token_id": END,
    "pad_token_id": None,
}
_ORIGINAL = {"original_max_position_embeddings": 21}
_DIFFERENCES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0}
        | _ORIGINAL,
    },
    "mistral": {"model_type": "mistral", "sliding_window": 7, "head_dim": 32},
    "qwen2": {
        "model_type": "qwen2",
        "sliding_window": 7,  # It is not in use.
        "rope_scaling": {"type": "yarn", "factor": 4.0} | _ORIGINAL,
    },
    "qwen2_windows": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "num_key_value_heads": 1},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 7,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 7,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "tie_word_embeddings": True,
    },
    "gemma3_unusual": {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "query_pre_attn_scalar": 9,
        "sliding_window": 5,
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 300.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        },
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": True,
    },
    "phi3": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.5, 2.0, 3.0, 4.0, 5.0, 6.0],
        },
        **_ORIGINAL,
    },
}
CONFIGS = {name: _SMALL | differences for name, differences in _DIFFERENCES.items()}
IN_GGUF = ("llama", "llama3", "qwen2", "qwen3", "gemma3", "phi3")
"""The others have settings that the converter drops."""


def logits_of(model):
    """Feed `IDS` in pieces, and return the logits after each of `STOPS`."""
    context = model.context(len(IDS))
    return np.stack([context.feed(IDS[start:stop]) for start, stop in itertools.pairwise((0, *STOPS))])


def head_width(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def tensors(config):
    """The weights by their Hugging Face names. Each value is exact in float16 and in bfloat16."""
    family, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * head_width(config)
    keys = config["num_key_value_heads"] * head_width(config)
    products = {"self_attn.o_proj": (width, queries), "mlp.down_proj": (width, inner)}
    if family == "phi3":
        products |= {"self_attn.qkv_proj": (queries + 2 * keys, width), "mlp.gate_up_proj": (2 * inner, width)}
    else:
        products |= {f"self_attn.{x}_proj": (queries if x == "q" else keys, width) for x in "qkv"}
        products |= {f"mlp.{x}_proj": (inner, width) for x in ("gate", "up")}
    layer = {f"{name}.weight": shape for name, shape in products.items()}
    for name, (rows, _) in products.items():
        if config.get("attention_bias") or (family == "qwen2" and name[-6:-5] in "qkv" and "attn" in name):
            layer[f"{name}.bias"] = (rows,)
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] * (family == "gemma3_text"))]
    layer |= {f"{name}_layernorm.weight": (width,) for name in norms}
    if family in ("qwen3", "gemma3_text"):
        layer |= {f"self_attn.{x}_norm.weight": (head_width(config),) for x in "qk"}
    shapes = {"model.embed_tokens.weight": (VOCABULARY, width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCABULARY, width)
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    rng = np.random.RandomState(0)  # Unlike default_rng, its stream is the same in every version of NumPy.
    result = {}
    for name, shape in shapes.items():
        mean = "norm" in name and family != "gemma3_text"
        values = rng.normal(mean, 0.2 if len(shape) == 1 else shape[1] ** -0.5, shape)
        result[name] = (np.rint(values * 512) / 512).astype(ml_dtypes.bfloat16).astype(np.float32)
    return result


def write_checkpoint(folder, config, weights=None, *, dtype=np.float32, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    weights = tensors(config) if weights is None else weights
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    places = {name: files[n % shards] if shards > 1 else "model.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        own = {name: values.astype(dtype) for name, values in weights.items() if places[name] == file}
        safetensors.numpy.save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    write_settings(folder, config)
    return folder


def write_settings(folder, config):
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": WORDS.index(word), "content": word, **flags} for word in SPECIAL],
        "pre_tokenizer": as_bytes,
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": {word: n for n, word in enumerate(WORDS)}, "merges": MERGES},
    }
    text = {"chat_template": CHAT_TEMPLATE, "eos_token": {"__type": "AddedToken", "content": "<|im_end|>"}}
    for name, values in {"config": config, "tokenizer": tokenizer, "tokenizer_config": text}.items():
        (folder / f"{name}.json").write_text(json.dumps(values))


def write_gguf(path, config, *, stored=None, edit=lambda writer: None, **writer_options):
    """`stored` takes a matrix's name and values, and gives its bytes and their type. `edit` may add to the file."""
    family = {"mistral": "llama", "gemma3_text": "gemma3"}.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, family, **writer_options)
    _add_settings(writer, config)
    _add_rope(writer, config)
    _add_tokenizer(writer)
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    for name, values in tensors(config).items():
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            values = (
                values.reshape(-1, 2, head_width(config) // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            )
        if family == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        name = names.get_name(name, (".weight", ".bias"))
        data, raw_dtype = stored(name, values) if stored and values.ndim == 2 else (values, None)
        writer.add_tensor(name, data, raw_dtype=raw_dtype)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantised_as(name):
    kind = gguf.GGMLQuantizationType[name]
    return lambda _, values: (gguf.quantize(values, kind), kind)


def _add_settings(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if "head_dim" in config:
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
    if writer.arch in ("gemma3", "phi3"):
        writer.add_sliding_window(config.get("sliding_window", 0))


def _add_rope(writer, config):
    width = int(head_width(config) * config.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(config["rope_theta"])
    if writer.arch in ("llama", "phi3"):
        writer.add_rope_dimension_count(width)
    scaling = config.get("rope_scaling", {})
    kind = scaling.get("rope_type", scaling.get("type"))
    original = scaling.get("original_max_position_embeddings", config.get("original_max_position_embeddings"))
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(scaling["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original)
    if kind == "longrope":
        stretch = config["max_position_embeddings"] / original
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch) / math.log(original)))
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.array(scaling[f"{length}_factor"], np.float32))
    if kind == "llama3":
        wavelengths = 2 * math.pi * config["rope_theta"] ** (np.arange(0, width, 2) / width)
        ends = [scaling["low_freq_factor"], scaling["high_freq_factor"]]
        factors = 1 / np.interp(original / wavelengths, ends, [1 / scaling["factor"], 1])
        writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))


def _add_tokenizer(writer):
    padding = [f"[PAD{n}]" for n in range(len(WORDS), VOCABULARY)]
    kinds = [gguf.TokenType.CONTROL if word in SPECIAL else gguf.TokenType.NORMAL for word in WORDS]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(WORDS + padding)
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges(MERGES)
    writer.add_bos_token_id(END - 1)
    writer.add_eos_token_id(END)
    writer.add_chat_template(CHAT_TEMPLATE)


def write_reciter(folder, text):
    """Write a model that answers every message with this text. No byte may be in it twice, and none is a newline.

    Its layers add nothing, so each token alone decides the next. After a "Z", it gives escape characters without end.
    """
    config = CONFIGS["llama3"] | {"num_hidden_layers": 1, "max_position_embeddings": 400}
    weights = tensors(config)
    for name, values in weights.items():
        if "o_proj" in name or "down_proj" in name or "lm_head" in name:
            values[...] = 0
    for token, following in [*itertools.pairwise([ord("\n"), *text.encode(), END]), *itertools.pairwise(b"Z\x1b\x1b")]:
        weights["lm_head.weight"][following] += 10 * weights["model.embed_tokens.weight"][token]
    return write_checkpoint(folder, config, weights)
