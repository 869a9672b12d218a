"""Chooses the next token from the logits."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import tilewright as tw
from tilewright.plugin.runtime import Array


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The steps are those of transformers, in its order. The defaults are llama.cpp's."""

    repetition_penalty: float = 1.0
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05

    def __post_init__(self) -> None:
        require_number("repetition_penalty", self.repetition_penalty, 1e-6, math.inf)
        require_number("temperature", self.temperature, 0, math.inf)
        require_number("top_k", self.top_k, 0, math.inf, whole=True)
        require_number("top_p", self.top_p, 0, 1)
        require_number("min_p", self.min_p, 0, 1)

    def choose(self, logits: Array, earlier: Sequence[int], rng: np.random.Generator) -> int:
        """`earlier` are the conversation's tokens so far."""
        logits = self._penalised(logits, earlier)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise tw.Error("the model's logits are not finite; its weights may be damaged")
        if self.temperature == 0:
            return best
        tokens, weights = self._candidates(logits, float(logits[best]))
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals[:-1], rng.random() * totals[-1], side="right")])

    def _penalised(self, logits: Array, earlier: Sequence[int]) -> Array:
        if self.repetition_penalty == 1:
            return logits
        seen = np.array(earlier, np.intp)
        values = logits[seen]
        logits = logits.copy()
        logits[seen] = np.where(values > 0, values / self.repetition_penalty, values * self.repetition_penalty)
        return logits

    def _candidates(self, logits: Array, highest: float) -> tuple[Array, Array]:
        """The tokens that the filters leave, and their probabilities over that of the likeliest."""
        least = np.partition(logits, -self.top_k)[-self.top_k] if 0 < self.top_k < logits.size else -math.inf
        tokens = np.flatnonzero(logits >= least)
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(float) - highest) / self.temperature)
        least_weight = self.min_p
        if self.top_p < 1:
            ordered = np.sort(weights)[::-1]
            totals = np.cumsum(ordered)
            least_weight = max(least_weight, ordered[np.searchsorted(totals, self.top_p * totals[-1])])
        kept = weights >= least_weight
        return tokens[kept], weights[kept]


def require_number(name: str, value: object, least: float, most: float, *, whole: bool = False) -> None:
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most or value == math.inf:  # type: ignore[operator]
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise tw.Error(f"{name} must be a {'whole ' * whole}number {bounds}, got {value!r}")
