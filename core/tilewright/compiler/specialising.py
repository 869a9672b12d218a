"""A model that may need more than one compile, each for the runs that it suits.

Most runs take the usual build. A run gets another *variant* if it feeds an optional input, gives two sizes to one axis
name, or breaks what the usual build assumed of its sizes. Some models have no usual build, because a rank or a list of
axes follows from their inputs. Those are compiled at their first run, and again for each new answer to the front end's
questions (`questions.py`).

A compile holds no lock that a run needs, so other requests go on meanwhile. Requests that need the same new build wait
for one compile. The builds share each weight that they pack alike, as `runtime/weights.py` describes.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

from tilewright.compiler.axis_names import fitted, with_unread_replaced
from tilewright.compiler.questions import Answers, Feed, Question, with_answer
from tilewright.errors import Error
from tilewright.ir.index import dim
from tilewright.runtime.model import Executable, KernelTime, Model, Out
from tilewright.runtime.plan import Signature, TensorInfo
from tilewright.runtime.sizes import Sizes
from tilewright.runtime.undecided import ANY_RANK

MOST_BUILDS = 16
_MOST_QUESTIONS = 1024
_MOST_SHAPES = 64


class Variant(NamedTuple):
    inputs: tuple[TensorInfo, ...]
    """The inputs that are fed, optional ones included, each with the shape to compile it for."""
    exact_shapes: bool = False
    """Whether to assume nothing of the sizes."""


class Build(NamedTuple):
    model: Model
    answers: Answers
    questions: Mapping[Answers, Question]


_Key: TypeAlias = tuple[Variant, Answers]


class _Locks:
    """`table` is held only for a moment, to read or change the builds. Each key being compiled has its own lock."""

    def __init__(self) -> None:
        self.table = threading.Lock()
        self._compiling: weakref.WeakValueDictionary[_Key, threading.Semaphore] = weakref.WeakValueDictionary()

    def for_compiling(self, key: _Key) -> threading.Semaphore:
        with self.table:
            return self._compiling.setdefault(key, threading.Semaphore())


class Specialising(Model):
    """With no usual build, `outputs` is as the file declares until the first run, and then the latest build's."""

    def __init__(
        self, usual: Model | Signature, build: Callable[[Variant, Feed], Build], target: str, threads: int
    ) -> None:
        """`usual` is the usual build, or the declared signature if there is none."""
        self._usual = usual if isinstance(usual, Model) else None
        if isinstance(usual, Model):
            super().__init__(usual.signature, usual.executable, target, threads)
            self.random_stream = usual.random_stream
        else:
            super().__init__(usual, cast(Executable, None), target, threads)
        self._build = build
        self._loosest = self.inputs
        """The inputs, with different names for all the axes that runs have shown to differ."""
        self._models: OrderedDict[_Key, Model] = OrderedDict()
        self._questions: OrderedDict[_Key, Question] = OrderedDict()
        """Both have the most recently used last."""
        self._by_shapes: dict[object, Model] = {}
        """The builds of recent runs, where their shapes alone chose them."""
        self._locks: dict[int, _Locks] = {}
        """By process, since a fork may come while one is held."""

    def execute(self, inputs: Mapping[str, Any], out: Out, **options: Any) -> tuple[dict[str, Any], list[KernelTime]]:
        if self._usual is not None:
            try:
                return self._usual.execute(inputs, out, **options)
            except Error:
                arrays = self.checked_inputs(inputs)
                if _shapes_of(arrays) not in self._by_shapes and self._suits(self._usual, arrays):
                    raise
            if (replaced := self._with_unread_replaced(self._usual, arrays)) is not None:
                return self._usual.execute(replaced, out, **options)
        else:
            arrays = self.checked_inputs(inputs)
        # The parts of the model that answer questions must draw the same random values as the whole.
        drawn: dict[str, Any] = {"drawn": self.random_stream.next_run()}
        shapes = _shapes_of(arrays)
        if (model := self._by_shapes.get(shapes)) is not None:
            return model.execute(arrays, out, **options, **drawn)
        feed = Feed(arrays, drawn)
        variant = self._variant(feed)
        model = self._model(variant, feed)
        if not _meets_assumptions(model, arrays):
            model = self._model(variant._replace(exact_shapes=True), feed)
        results = model.execute(arrays, out, **options, **drawn)
        self._loosest = fitted(self._loosest, arrays)
        if not feed.were_values_read:
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes.clear()
            self._by_shapes[shapes] = model
        return results

    def checked_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        optional = [info for info in self.optional_inputs if isinstance(inputs, Mapping) and info.name in inputs]
        if not optional:
            return super().checked_inputs(inputs)
        fed = {info.name: self._input(info, inputs[info.name]) for info in optional}
        return super().checked_inputs({name: x for name, x in inputs.items() if name not in fed}) | fed

    def _suits(self, model: Model, arrays: Mapping[str, Any]) -> bool:
        """Whether these inputs are for the usual build, so that its error stands."""
        is_usual = len(arrays) == len(self.inputs) and fitted(self.inputs, arrays) == self.inputs
        return is_usual and _meets_assumptions(model, arrays)

    def _with_unread_replaced(self, usual: Model, arrays: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return inputs that suit the usual build, if these fail to only by arrays that their run would not read."""
        unread = usual.signature.provisos.unread
        flags = {flag: usual.fetch(arrays[flag]).any() for flag in {each.flag for each in unread}}
        names = {each.name for each in unread if flags[each.flag] == each.value}
        if not names:
            return None
        replaced = with_unread_replaced(self.inputs, arrays, names)
        return replaced if self._suits(usual, replaced) else None

    def _variant(self, feed: Feed) -> Variant:
        arrays = feed.arrays
        required = self.inputs if fitted(self.inputs, arrays) == self.inputs else self._loosest
        inputs = [*required, *(info for info in self.optional_inputs if info.name in arrays)]
        for n, info in enumerate(inputs):
            if info.shape == ANY_RANK:
                axes = range(len(arrays[info.name].shape))
                inputs[n] = replace(info, shape=tuple(dim(f"{info.name}.{axis}") for axis in axes))
        return Variant(fitted(inputs, arrays))

    def _model(self, variant: Variant, feed: Feed) -> Model:
        """Return the build of a variant for this feed's answers. It is compiled if there is none."""
        if self._usual is not None and variant == Variant(self.inputs):
            return self._usual
        locks = self._locks.get(os.getpid()) or self._locks.setdefault(os.getpid(), _Locks())
        answers: Answers = ()
        while True:
            key = variant, answers
            found = self._find(key, locks)
            if found is None:
                with locks.for_compiling(key):
                    found = self._find(key, locks) or self._add(variant, self._build(variant, feed), locks)
            if isinstance(found, Model):
                return found
            answers = with_answer(answers, found(feed))

    def _find(self, key: _Key, locks: _Locks) -> Model | Question | None:
        with locks.table:
            for table in (self._models, self._questions):
                if key in table:
                    table.move_to_end(key)
                    return table[key]
        return None

    def _add(self, variant: Variant, build: Build, locks: _Locks) -> Model:
        dropped: list[object] = []  # Unloading takes time, so these are let go outside the lock.
        with locks.table:
            for answers, question in build.questions.items():
                self._questions.setdefault((variant, answers), question)
            self._models[variant, build.answers] = build.model
            for table, most in ((self._models, MOST_BUILDS), (self._questions, _MOST_QUESTIONS)):
                dropped += [table.popitem(last=False) for _ in range(len(table) - most)]
            if dropped:
                self._by_shapes.clear()
            if self._usual is None:
                self.outputs = build.model.outputs
                self.device = build.model.device
                self.has_clock = build.model.has_clock
        return build.model


def _shapes_of(arrays: Mapping[str, Any]) -> object:
    return tuple([(name, array.shape) for name, array in arrays.items()])


def _meets_assumptions(model: Model, arrays: Mapping[str, Any]) -> bool:
    if not model.signature.provisos.assumed:
        return True
    sizes = Sizes.shown_by(model.signature, [arrays[info.name].shape for info in model.inputs])
    return sizes.broken_assumption() is None
