"""Random serial blocks, against the same loops in Python: whatever is found independent must really be so."""

import numpy as np
import pytest

import tilewright as tw
from support import assert_gives, configs, pick

SIDE = 19


class Writer:
    """Writes steps, and the same as Python's text. Each part is a pair of the two."""

    def __init__(self, rng, x):
        self.rng, self.steps, self.lines = rng, tw.Steps(), []
        self.arrays = [(self.steps.array(x), name) for name in "ab"]
        self.sources = [*self.arrays, (x, "x"), (x, "x")]

    def index(self, turns, usual):
        kind = self.rng.random()
        if kind < 0.8 and usual is not None:
            return usual
        if kind < 0.9 or not turns:
            element, text = self.element(turns, *pick(self.rng, *self.sources), is_plain=True)
            return element & 15, f"{text} & 15"
        turn, text = pick(self.rng, *turns)
        return pick(self.rng, (SIDE - 1 - turn, f"{SIDE - 1} - {text}"), (turn, text))

    def place(self, turns, is_plain=False):
        usual = [turns[0] if turns else (3, "3"), turns[-1] if len(turns) > 1 else (5, "5")]
        (row, a), (column, b) = usual if is_plain else (self.index(turns, each) for each in usual)
        return (row, column), f"[{a}, {b}]"

    def element(self, turns, array, name, is_plain=False):
        at, text = self.place(turns, is_plain)
        return array[at], name + text

    def value(self, turns, scalars):
        terms = [self.element(turns, *pick(self.rng, *self.sources)) for _ in range(2)]
        (a, left), (b, right) = terms[0], pick(self.rng, terms[1], *((x.value, name) for x, name in scalars))
        return (a * 3 + b + 1) & 1023, f"({left} * 3 + {right} + 1) & 1023"

    def body(self, turns, scalars, depth):
        indent, scalars = "    " * depth, list(scalars)
        for _ in range(self.rng.integers(1, 4)):
            kind, (value, text), name = self.rng.random(), self.value(turns, scalars), f"v{len(self.lines)}"
            if kind < (0.9, 0.55, 0.15, 0)[min(depth, 3)]:
                stops = self.rng.random() < 0.15
                self.lines += [f"{indent}for {name} in range({SIDE}):"]
                self.lines += [f"{indent}    if ({text}) > 700: break"] * stops
                with self.steps.loop(SIDE, until=value > 700 if stops else None) as turn:
                    self.body([*turns, (turn, name)], scalars, depth + 1)
            elif kind > 0.93 and depth < 3:
                self.lines.append(f"{indent}if ({text}) > 400:")
                with self.steps.when(value > 400):
                    self.body(turns, scalars, depth + 1)
            elif (kind := self.rng.random()) < 0.2:
                scalars.append((self.steps.scalar(value), name))
                self.lines.append(f"{indent}{name} = {text}")
            elif kind < 0.4 and scalars:
                scalar, name = pick(self.rng, *scalars)
                scalar.value = value
                self.lines.append(f"{indent}{name} = {text}")
            else:
                (array, name), (at, place) = pick(self.rng, *self.arrays), self.place(turns)
                array[at] = value
                self.lines.append(f"{indent}{name}{place} = {text}")


@pytest.mark.seeds(8, 150)
def test_steps_mean_what_the_same_loops_do_in_python(target, seed):
    rng, x = np.random.default_rng(seed), tw.placeholder((SIDE, SIDE), "int32")
    writer, data = Writer(rng, x), rng.integers(0, 1024, x.shape, "int32")
    writer.body([], [], 0)
    (a, _), (b, _) = writer.arrays
    with writer.steps.loops(x.shape) as at:
        a[at] += b[at] * 1024
    exec(text := "\n".join(writer.lines), names := {"x": data, "a": data.copy(), "b": data.copy()})
    with configs(rng):
        kernel = tw.build([x], writer.steps.result(a), target, threads=2)
    assert_gives(kernel, [data], names["a"] + names["b"] * 1024, message=text, rounds=1)
