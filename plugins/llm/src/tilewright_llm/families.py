"""The families of models. Each says only how it differs from Llama; `decoder.py` has the parts that they share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import tilewright as tw


@dataclass(frozen=True, kw_only=True)
class Family:
    model_types: tuple[str, ...]
    """What a Hugging Face config calls it."""
    gguf: str
    """What a GGUF file calls it."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    """What transformers assumes for a setting that a config leaves out, where that is not as for Llama."""
    activation: str = "silu"
    norms_heads: bool = False
    """Whether each head's queries and keys go through a norm."""
    norms_outputs: bool = False
    """Whether attention and the feed-forward network have a norm after them as well as before."""
    norm_offset: float = 0.0
    """What is added to the weights of a checkpoint's norms. A GGUF file holds the sums."""
    scales_embedding: bool = False
    """Whether embeddings are multiplied by the root of their width."""
    fuses_projections: bool = False
    """Whether the weights of queries, keys and values are stored as one, and those of the gate and `up` too."""
    permuted_in_gguf: bool = False
    """Whether a GGUF file orders the rows of queries and keys so that neighbours are rotated together."""
    has_windows: bool = True
    """Whether transformers heeds a config's `sliding_window`."""
    global_every: int | None = None
    """If only one layer in so many sees beyond the sliding window, that number."""


FAMILIES = (
    Family(model_types=("llama",), gguf="llama", permuted_in_gguf=True, has_windows=False),
    Family(
        model_types=("mistral",),
        gguf="llama",
        permuted_in_gguf=True,
        defaults={"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    ),
    Family(model_types=("qwen2",), gguf="qwen2", defaults={"use_sliding_window": False, "max_window_layers": 28}),
    Family(
        model_types=("qwen3",),
        gguf="qwen3",
        norms_heads=True,
        defaults={"use_sliding_window": False, "max_window_layers": 28, "head_dim": 128},
    ),
    Family(
        model_types=("gemma3_text", "gemma3"),
        gguf="gemma3",
        activation="gelu_pytorch_tanh",
        norms_heads=True,
        norms_outputs=True,
        norm_offset=1.0,
        scales_embedding=True,
        global_every=6,
        defaults={
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "hidden_size": 2304,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "tie_word_embeddings": True,
        },
    ),
    Family(model_types=("phi3",), gguf="phi3", fuses_projections=True, defaults={"rms_norm_eps": 1e-5}),
)


def by_model_type(name: object) -> Family:
    return _find(name, {model_type: family for family in FAMILIES for model_type in family.model_types})


def by_gguf_name(name: object) -> Family:
    return _find(name, {family.gguf: family for family in reversed(FAMILIES)})


def _find(name: object, known: Mapping[str, Family]) -> Family:
    if not isinstance(name, str) or name not in known:
        raise tw.Error(
            f"its family {name!r} is not supported; the families are {', '.join(sorted(known))}. "
            "A model of another family may run from an ONNX folder"
        )
    return known[name]
