"""A model that is compiled at its first run, and again for each new value of the inputs that decide its shapes.

A compile holds no lock that a run needs, so requests for other values go on meanwhile. Requests for the same new value
wait for one compile. The variants share each weight that they pack alike, as `runtime/weights.py` describes.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

from tilewright.dispatch import plugins
from tilewright.dispatch.front_end import Shapes
from tilewright.errors import Error
from tilewright.ir.index import dim
from tilewright.runtime.model import Executable, KernelTime, Model, Out, as_array
from tilewright.runtime.options import Options, Values
from tilewright.runtime.undecided import MOST_VALUES, Undecided

MOST_VARIANTS = 16
_Key = tuple[Values, tuple[tuple[str, int], ...]]
"""The inputs that a compile has the values of, and the ranks that the file leaves out."""


class _Locks:
    """`table` is held only for a moment, to read or change the variants. Each key being compiled has its own lock."""

    def __init__(self) -> None:
        self.table = threading.Lock()
        self._compiling: weakref.WeakValueDictionary[_Key, threading.Semaphore] = weakref.WeakValueDictionary()

    def for_compiling(self, key: _Key) -> threading.Semaphore:
        with self.table:
            return self._compiling.setdefault(key, threading.Semaphore())


class Specialising(Model):
    """Until its first run, `outputs` is what the file declares. Afterwards it is those of the latest compile."""

    def __init__(
        self, need: Undecided, compile: Callable[[Options, Shapes], Model], options: Options, shapes: Shapes
    ) -> None:
        backend, target = plugins.installed().resolve(options)
        super().__init__(need.declared, cast(Executable, None), str(target), target.threads)
        self.has_clock = backend.interpreter is None
        self._compile = compile
        self._options = options
        self._shapes = shapes
        self._values = need.values
        self._ranks = need.ranks
        self._variants: OrderedDict[_Key, Model] = OrderedDict()
        """The compiled variants, the most recently used last."""
        self._locks: dict[int, _Locks] = {}
        """By process, since a fork may come while one is held."""

    def execute(self, inputs: Mapping[str, Any], out: Out, **options: Any) -> tuple[dict[str, Any], list[KernelTime]]:
        return self._variant(inputs).execute(inputs, out, **options)

    def _variant(self, inputs: Mapping[str, Any]) -> Model:
        self._require_names(inputs)
        locks = self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), _Locks())
        while True:
            key = self._key(inputs)
            if (model := self._compiled(key, locks)) is not None:
                return model
            with locks.for_compiling(key):
                if key != self._key(inputs):  # The compile that was waited for found that more inputs decide.
                    continue
                try:
                    return self._compiled(key, locks) or self._add(key, locks)
                except Undecided as need:
                    with locks.table:
                        self._values |= need.values
                        self._ranks |= need.ranks

    def _compiled(self, key: _Key, locks: _Locks) -> Model | None:
        with locks.table:
            if key in self._variants:
                self._variants.move_to_end(key)
            return self._variants.get(key)

    def _add(self, key: _Key, locks: _Locks) -> Model:
        values, ranks = key
        shapes = {name: [dim(f"{name}.{axis}") for axis in range(rank)] for name, rank in ranks}
        model = self._compile(replace(self._options, values=values), {**self._shapes, **shapes})
        with locks.table:
            self._variants[key] = model
            self.outputs = model.outputs
            self.device = model.device
            self.has_clock = model.has_clock
            oldest = self._variants.popitem(last=False) if len(self._variants) > MOST_VARIANTS else None
        del oldest  # Unloading it takes time, so it is dropped outside the lock.
        return model

    def _key(self, inputs: Mapping[str, Any]) -> _Key:
        values = []
        ranks = []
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
