"""Builds the graph of a decoder-only transformer. One run appends some tokens, and gives the last one's logits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

import tilewright as tw
from tilewright import ops
from tilewright.plugin.front_end import ReadOptions
from tilewright_llm import names
from tilewright_llm.architecture import Architecture, Layer, Rope
from tilewright_llm.weights import FLOATS, Weight, Weights

ACTIVATIONS: dict[str, Callable[[tw.Tensor], tw.Tensor]] = {
    "silu": lambda x: ops.multiply(x, ops.sigmoid(x)),
    "gelu": ops.gelu,
    "gelu_pytorch_tanh": lambda x: ops.gelu(x, approximate=True),
    "gelu_new": lambda x: ops.gelu(x, approximate=True),
    "relu": ops.relu,
}
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def build(architecture: Architecture, weights: Weights, options: ReadOptions, *, is_gguf: bool) -> tw.Graph:
    if options.shapes:
        raise tw.Error("a language model takes any number of tokens; leave out shapes=")
    graph = _Decoder(architecture, weights, options, is_gguf).graph()
    weights.require_all_taken()
    return graph


class _Decoder:
    def __init__(self, architecture: Architecture, weights: Weights, options: ReadOptions, is_gguf: bool) -> None:
        self._model = architecture
        self._family = architecture.family
        self._weights = weights
        self._is_permuted = is_gguf and self._family.permuted_in_gguf
        self._norm_offset = 0.0 if is_gguf else self._family.norm_offset
        self._rounds_activations = options.settings.get("activations", "int8") == "int8"
        self._count = tw.dim("count")
        self._length = tw.dim("length")
        self._inputs: dict[str, tw.Tensor] = {}
        self._caches: dict[str, tw.Tensor] = {}
        self._turns: dict[Rope, tuple[tw.Tensor, tw.Tensor]] = {}

    def graph(self) -> tw.Graph:
        model = self._model
        embedding = self._weights.take(EMBEDDING, None, model.width)
        table = embedding.tensor()
        x = ops.take(table, self._input(names.IDS, (1, self._count), "int64"))
        if self._family.scales_embedding:
            x = ops.multiply(x, math.sqrt(model.width))
        for number, layer in enumerate(model.layers):
            x = self._layer(x, number, layer)
        last = self._norm(last_position(x), "model.norm")
        head = self._weights.take(HEAD, *embedding.shape) if HEAD in self._weights else embedding
        logits = self._product(last, head, table if head is embedding else head.tensor())
        if model.logit_softcap:
            logits = ops.multiply(ops.tanh(ops.divide(logits, model.logit_softcap)), model.logit_softcap)
        return tw.Graph(self._inputs, {names.LOGITS: logits, **self._caches})

    def _layer(self, x: tw.Tensor, number: int, layer: Layer) -> tw.Tensor:
        prefix = f"model.layers.{number}"
        attended = self._attention(self._norm(x, f"{prefix}.input_layernorm"), number, layer)
        if not self._family.norms_outputs:
            x = ops.add(x, attended)
            return ops.add(x, self._feed_forward(self._norm(x, f"{prefix}.post_attention_layernorm"), prefix))
        x = ops.add(x, self._norm(attended, f"{prefix}.post_attention_layernorm"))
        fed = self._feed_forward(self._norm(x, f"{prefix}.pre_feedforward_layernorm"), prefix)
        return ops.add(x, self._norm(fed, f"{prefix}.post_feedforward_layernorm"))

    def _attention(self, x: tw.Tensor, number: int, layer: Layer) -> tw.Tensor:
        model = self._model
        prefix = f"model.layers.{number}.self_attn"
        heads = {"q_proj": model.heads, "k_proj": model.kv_heads, "v_proj": model.kv_heads}
        sizes = [count * model.head_width for count in heads.values()]
        if self._family.fuses_projections:
            projected = self._fused_projections(x, f"{prefix}.qkv_proj", sizes)
        else:
            projected = [
                self._projection(x, f"{prefix}.{name}", size, is_permuted=self._is_permuted and name != "v_proj")
                for name, size in zip(heads, sizes, strict=True)
            ]
        q, k, v = (
            ops.reshape(part, [1, self._count, count, model.head_width])
            for part, count in zip(projected, heads.values(), strict=True)
        )
        if self._family.norms_heads:
            q = self._norm(q, f"{prefix}.q_norm")
            k = self._norm(k, f"{prefix}.k_norm")
        cos, sin = self._turn(layer.rope)
        keys = self._appended(ops.rotary(k, cos, sin), number, "key")
        values = self._appended(v, number, "value")
        q = ops.rotary(q, cos, sin)
        y = ops.grouped_attention(q, keys, values, scale=model.attention_scale, window=layer.window)
        return self._projection(ops.reshape(y, [1, self._count, sizes[0]]), f"{prefix}.o_proj", model.width)

    def _feed_forward(self, x: tw.Tensor, prefix: str) -> tw.Tensor:
        inner = self._weights.take(f"{prefix}.mlp.down_proj.weight", self._model.width, None).shape[1]
        if self._family.fuses_projections:
            gate, up = self._fused_projections(x, f"{prefix}.mlp.gate_up_proj", [inner, inner])
        else:
            gate = self._projection(x, f"{prefix}.mlp.gate_proj", inner)
            up = self._projection(x, f"{prefix}.mlp.up_proj", inner)
        gated = ops.multiply(ACTIVATIONS[self._model.activation](gate), up)
        return self._projection(gated, f"{prefix}.mlp.down_proj", self._model.width)

    def _projection(self, x: tw.Tensor, name: str, size: int, *, is_permuted: bool = False) -> tw.Tensor:
        def take(part: str, *shape: int) -> Weight:
            weight = self._weights.take(f"{name}.{part}", *shape)
            return weight.unpermuted(self._model.head_width) if is_permuted else weight

        weight = take("weight", size, _width(x))
        y = self._product(x, weight, weight.tensor())
        return ops.add(y, take("bias", size).tensor()) if f"{name}.bias" in self._weights else y

    def _fused_projections(self, x: tw.Tensor, name: str, sizes: Sequence[int]) -> list[tw.Tensor]:
        """Take the weight apart, so that the compiler sees the same graph as for any other family."""
        whole = self._weights.take(f"{name}.weight", sum(sizes), _width(x))
        parts = map(whole.rows, itertools.accumulate(sizes, initial=0), sizes)
        return [self._product(x, part, part.tensor()) for part in parts]

    def _product(self, x: tw.Tensor, weight: Weight, values: tw.Tensor) -> tw.Tensor:
        is_rounded = self._rounds_activations and weight.format not in FLOATS
        return ops.dense(ops.round_to_int8(x) if is_rounded else x, values)

    def _norm(self, x: tw.Tensor, name: str) -> tw.Tensor:
        scale = self._weights.take(f"{name}.weight", _width(x)).values().astype(np.float32) + self._norm_offset
        mean_square = ops.mean(ops.multiply(x, x), -1, keepdims=True)
        inverse_root = ops.divide(1.0, ops.sqrt(ops.add(mean_square, self._model.epsilon)))
        return ops.multiply(ops.multiply(x, inverse_root), tw.constant(scale))

    def _turn(self, rope: Rope) -> tuple[tw.Tensor, tw.Tensor]:
        """The cosines and sines for the new positions. Each run computes them once, so there is no table to store."""
        if rope not in self._turns:
            frequencies = tw.constant(rope.frequencies.astype(np.float32))
            if rope.long_frequencies is not None:
                is_long = self._input(names.longer_than(rope.long_after), (), "bool")
                frequencies = ops.where(is_long, tw.constant(rope.long_frequencies.astype(np.float32)), frequencies)
            positions = ops.cast(ops.arange(self._length, self._length + self._count), "float32")
            angles = ops.multiply(ops.reshape(positions, [1, self._count, 1]), frequencies)
            cos, sin = (ops.multiply(function(angles), rope.magnitude) for function in (ops.cos, ops.sin))
            self._turns[rope] = cos, sin
        return self._turns[rope]

    def _appended(self, new: tw.Tensor, number: int, part: str) -> tw.Tensor:
        past_name, present_name = names.cache_pair(number, part)
        shape = (1, self._model.kv_heads, self._length, self._model.head_width)
        past = self._input(past_name, shape, "float32")
        rows = ops.transpose(new, [0, 2, 1, 3])
        self._caches[present_name] = ops.concat([past, rows], 2)
        return self._caches[present_name]

    def _input(self, name: str, shape: Sequence[int | tw.Index], dtype: str) -> tw.Tensor:
        if name not in self._inputs:
            self._inputs[name] = tw.placeholder(shape, dtype, name)
        return self._inputs[name]


def last_position(x: tw.Tensor) -> tw.Tensor:
    """Cut a tensor of (batch, positions, width) to one position."""
    return ops.take(x, tw.constant(np.array([-1])), axis=1)


def _width(x: tw.Tensor) -> int:
    width = x.shape[-1]
    assert isinstance(width, int)
    return width
