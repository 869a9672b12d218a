"""The names of a compiled decoder's inputs and outputs. They are those of an ONNX export, whatever the source."""

IDS = "input_ids"
MASK = "attention_mask"
POSITIONS = "position_ids"
HAS_PAST = "use_cache_branch"
"""Which branch of one of Optimum's merged decoders to take."""
KEPT_LOGITS = "num_logits_to_keep"
LOGITS = "logits"
_LONGER_THAN = "longer_than_"


def longer_than(length: int) -> str:
    """The input that says whether the conversation is so long that it takes the model's other rotary frequencies."""
    return f"{_LONGER_THAN}{length}"


def length_in(name: str) -> int | None:
    """The inverse of `longer_than`. It gives None for any other name."""
    digits = name.removeprefix(_LONGER_THAN)
    return int(digits) if digits != name and digits.isdecimal() else None


def cache_pair(layer: int, part: str) -> tuple[str, str]:
    """The input and the output for a layer's "key" or "value"."""
    return f"past_key_values.{layer}.{part}", f"present.{layer}.{part}"


def cache_pairs(layers: int) -> dict[str, str]:
    return dict(cache_pair(layer, part) for layer in range(layers) for part in ("key", "value"))
