"""A model that is compiled at its first run, and again for each new value of the inputs that decide its shapes."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

from tilewright.compiler.models import Shapes
from tilewright.dispatch import plugins
from tilewright.errors import Error
from tilewright.ir.index import dim
from tilewright.runtime.model import Executable, KernelTime, Model, Out, as_array
from tilewright.runtime.options import Options, Values
from tilewright.runtime.undecided import MOST_VALUES, Undecided

MOST_VARIANTS = 16
_Key = tuple[Values, tuple[tuple[str, int], ...]]
"""The inputs that a compile has the values of, and the ranks that the file leaves out."""


class Specialising(Model):
    """Until its first run, `outputs` is what the file declares. Afterwards it is those of the latest compile."""

    def __init__(
        self, need: Undecided, compile: Callable[[Options, Shapes], Model], options: Options, shapes: Shapes
    ) -> None:
        backend, target = plugins.installed().resolve(options)
        super().__init__(need.declared, cast(Executable, None), str(target), target.threads)
        self.has_clock = backend.interpreter is None
        self._compile, self._options, self._shapes = compile, options, shapes
        self._values, self._ranks = need.values, need.ranks
        self._variants: OrderedDict[_Key, Model] = OrderedDict()
        self._locks: dict[int, threading.Lock] = {}
        """By process, since a fork may come while one is held."""

    def run(self, inputs: Mapping[str, Any], out: Out = None) -> dict[str, Any]:
        return self._variant(inputs).run(inputs, out)

    def profile(self, inputs: Mapping[str, Any], out: Out = None) -> list[KernelTime]:
        return self._variant(inputs).profile(inputs, out)

    def _variant(self, inputs: Mapping[str, Any]) -> Model:
        self._require_names(inputs)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            while (key := self._key(inputs)) not in self._variants:
                shapes = {name: [dim(f"{name}.{axis}") for axis in range(rank)] for name, rank in key[1]}
                try:
                    model = self._compile(replace(self._options, values=key[0]), {**self._shapes, **shapes})
                except Undecided as need:
                    self._values, self._ranks = self._values | need.values, self._ranks | need.ranks
                    continue
                self._variants[key] = model
                self.outputs, self.device, self.has_clock = model.outputs, model.device, model.has_clock
                if len(self._variants) > MOST_VARIANTS:
                    self._variants.popitem(last=False)
            self._variants.move_to_end(key)
            return self._variants[key]

    def _key(self, inputs: Mapping[str, Any]) -> _Key:
        values, ranks = [], []
        for info in self.inputs:
            if info.name in self._ranks:
                ranks.append((info.name, as_array(inputs[info.name], f"input '{info.name}'").ndim))
            if info.name in self._values:
                array = self._input(info, inputs[info.name])
                if array.size > MOST_VALUES:
                    raise Error(
                        f"the values of input '{info.name}' decide a shape, so it may hold at most {MOST_VALUES}, "
                        f"not {array.size}; make it a constant of the model"
                    )
                values.append((info.name, array.shape, array.tobytes()))
        return tuple(values), tuple(ranks)
