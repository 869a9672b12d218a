"""The questions that a front end asks of the run which it is compiling for, kept so that later runs can answer them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilewright.dispatch.front_end import Run
from tilewright.errors import Error
from tilewright.ir.index import Size
from tilewright.ir.tensor import Array
from tilewright.runtime.model import Model
from tilewright.runtime.plan import Signature, TensorInfo
from tilewright.runtime.sizes import Sizes

if TYPE_CHECKING:
    from tilewright.graph import Graph
    from tilewright.graph.divide import Divided

Answers: TypeAlias = tuple[tuple[tuple[int, ...], bytes], ...]
"""The shape and the bytes of each answer so far. They decide what the next question is, or else which graph is read."""


class Feed:
    """The checked inputs of one run, and what else `Model.execute` was given that can change the answers."""

    def __init__(self, arrays: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self.arrays = arrays
        self.options = options
        self.were_values_read = False
        """Whether some answer so far has needed more than the shapes of the arrays."""
        self._sizes: Sizes | None = None

    def sizes(self, inputs: tuple[TensorInfo, ...]) -> Sizes:
        if self._sizes is None:
            self._sizes = Sizes.shown_by(Signature(inputs, ()), [self.arrays[info.name].shape for info in inputs])
        return self._sizes


Question: TypeAlias = Callable[[Feed], Array]


def with_answer(answers: Answers, answer: Array) -> Answers:
    return *answers, (answer.shape, answer.tobytes())


class AskedRun(Run):
    """Answers a front end's questions for one feed, and notes each question under the answers that led to it."""

    def __init__(self, feed: Feed, compile_graph: Callable[[Graph | Divided, Answers], Model]) -> None:
        self.answers: Answers = ()
        self.questions: dict[Answers, Question] = {}
        self._feed = feed
        self._compile_graph = compile_graph
        self._failure: Error | None = None

    def sizes(self, inputs: tuple[TensorInfo, ...], sizes: Sequence[Size]) -> list[int]:
        def question(feed: Feed) -> Array:
            known = feed.sizes(inputs)
            return np.array([known[size] for size in sizes], np.int64)

        return [int(value) for value in self._ask(lambda: question)]

    def values(self, graph: Graph | Divided) -> Array:
        def make_question() -> Question:
            probe = self._compile_graph(graph, self.answers)

            def question(feed: Feed) -> Array:
                feed.were_values_read = True
                (answer,) = probe.execute(feed.arrays, None, **feed.options)[0].values()
                return np.asarray(answer)

            return question

        return self._ask(make_question)

    def require_answered(self) -> None:
        """Raise the error of any question that failed, in case the front end caught it and tried another way."""
        if self._failure is not None:
            raise self._failure

    def _ask(self, make_question: Callable[[], Question]) -> Array:
        self.require_answered()
        try:
            question = make_question()
            answer = question(self._feed)
        except Error as problem:
            self._failure = Error(str(problem))
            raise
        self.questions[self.answers] = question
        self.answers = with_answer(self.answers, answer)
        return answer
