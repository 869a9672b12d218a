"""Runs a compiled decoder on some tokens, whichever inputs its source gave it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

import tilewright as tw
from tilewright.plugin.runtime import Array
from tilewright_llm import names
from tilewright_llm.formats.outline import Outline

PIECE = 512
"""The most tokens in one run. It bounds the memory for activations, and how long Ctrl-C waits."""
_FED = {names.IDS, names.MASK, names.POSITIONS, names.HAS_PAST, names.KEPT_LOGITS}
RunState = Callable[[dict[str, Array]], dict[str, Array]]


class Runner:
    def __init__(self, compiled: tw.Model, outline: Outline) -> None:
        self.compiled = compiled
        self._inputs = {info.name: info for info in compiled.inputs}
        others = [names.length_in(name) for name in self._inputs.keys() - _FED]
        if names.IDS not in self._inputs or None in others:
            raise tw.Error(
                f"besides its cache it takes {', '.join(self._inputs)}, but a decoder may take only "
                f"{names.IDS}, {names.MASK} and {names.POSITIONS}; export it for text-generation-with-past"
            )
        widths = [info.shape[-1] for info in compiled.outputs if info.name == names.LOGITS and info.shape]
        if not widths or not isinstance(widths[0], int):
            raise tw.Error(f"it has no output '{names.LOGITS}' with a fixed number of columns")
        self.vocabulary_size: int = widths[0]
        self.long_after = others[0] if others else None
        """The length beyond which the model has other rotary frequencies, if it has any."""
        self.most_positions = outline.most_positions
        self._is_merged = names.HAS_PAST in self._inputs
        self._is_stepwise = outline.is_stepwise

    def run(self, run_state: RunState, tokens: Sequence[int], start: int, *, is_long: bool) -> Array:
        """Append `tokens[start:]` to a state that holds those before them, and return the last one's logits."""
        while start < len(tokens):
            piece = tokens[start : start + self._most_tokens(start, len(tokens))]
            outputs = run_state(self._inputs_for(piece, start, is_long))
            start += len(piece)
        return np.array(outputs[names.LOGITS].reshape(-1, self.vocabulary_size)[-1], np.float32)

    def _most_tokens(self, start: int, length: int) -> int:
        """A merged decoder has a branch for a whole first prompt, and another that was traced for one token more."""
        if self._is_merged:
            return 1 if start else length
        return 1 if self._is_stepwise else PIECE

    def _inputs_for(self, ids: Sequence[int], start: int, is_long: bool) -> dict[str, Array]:
        stop = start + len(ids)
        inputs = {}
        for name, info in self._inputs.items():
            dtype = info.dtype.numpy
            if name == names.IDS:
                inputs[name] = np.array([ids], dtype)
            elif name == names.MASK:
                inputs[name] = np.ones((1, stop), dtype)
            elif name == names.POSITIONS:
                inputs[name] = np.arange(start, stop, dtype=dtype)[None]
            else:
                value = {names.HAS_PAST: start > 0, names.KEPT_LOGITS: 1}.get(name, is_long)
                inputs[name] = np.full((1,) * len(info.shape), value, dtype)
        return inputs
