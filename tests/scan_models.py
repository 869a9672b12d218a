"""Two scans to schedule, each with the same calculation in NumPy."""

import math

import numpy as np

import tilewright as tw

ROWS = 11
WIDTH = 6
KEYS = 4
"""How many keys one step of attention takes."""


def filled(shape, value, name):
    return tw.compute(shape, lambda *_: tw.const(value, "float32"), name=name)


def attention(rows=ROWS, blocks=3):
    """Attention by online softmax. Return its inputs, its result, and the same in NumPy."""
    q = tw.placeholder((rows, WIDTH), name="q")
    k = tw.placeholder((blocks, KEYS, WIDTH), name="k")
    v = tw.placeholder((blocks, KEYS, WIDTH), name="v")
    d = tw.reduce_axis(WIDTH, "d")
    key = tw.reduce_axis(KEYS, "key")

    def one_block(step, peak, total, sums):
        scores = tw.compute((rows, KEYS), lambda i, j: tw.sum(q[i, d] * k[step, j, d], over=d), name="scores")
        top = tw.compute((rows,), lambda i: tw.max(scores[i, key], over=key), name="top")
        higher = tw.compute((rows,), lambda i: tw.maximum(peak[i], top[i]), name="higher")
        decay = tw.compute((rows,), lambda i: tw.exp(peak[i] - higher[i]), name="decay")
        weights = tw.compute((rows, KEYS), lambda i, j: tw.exp(scores[i, j] - higher[i]), name="weights")
        mass = tw.compute((rows,), lambda i: tw.sum(weights[i, key], over=key), name="mass")
        mix = tw.compute((rows, WIDTH), lambda i, c: tw.sum(weights[i, key] * v[step, key, c], over=key), name="mix")
        next_total = tw.compute((rows,), lambda i: total[i] * decay[i] + mass[i], name="next_total")
        next_sums = tw.compute((rows, WIDTH), lambda i, c: sums[i, c] * decay[i] + mix[i, c], name="next_sums")
        return higher, next_total, next_sums

    starts = [filled((rows,), -math.inf, "lowest"), filled((rows,), 0, "nothing"), filled((rows, WIDTH), 0, "zeros")]
    _, total, sums = tw.scan(blocks, starts, one_block, name="online")
    result = tw.compute((rows, WIDTH), lambda i, c: sums[i, c] / total[i], name="result")

    def in_numpy(q, k, v):
        weights = np.exp(q @ k.reshape(-1, WIDTH).T)
        return weights / weights.sum(1, keepdims=True) @ v.reshape(-1, WIDTH)

    return [q, k, v], result, in_numpy


def recurrent(rows=ROWS, steps=5):
    """A recurrent layer with two states, each of which reads the other, and with the hidden one at every step."""
    x = tw.placeholder((steps, rows, WIDTH), name="x")
    w = tw.placeholder((WIDTH, WIDTH), name="w")
    first = tw.placeholder((rows, WIDTH), name="first")
    d = tw.reduce_axis(WIDTH, "d")

    def one_step(step, hidden, cell):
        gate = tw.compute(hidden.shape, lambda i, j: tw.sum(hidden[i, d] * w[d, j], over=d), name="gate")
        new = tw.compute(hidden.shape, lambda i, j: tw.tanh(gate[i, j] + cell[i, j] + x[step, i, j]), name="new")
        turned = tw.compute(cell.shape, lambda i, j: cell[i, WIDTH - 1 - j] * 0.5 + hidden[i, j], name="turned")
        return new, turned, new

    _, _, outputs = tw.scan(steps, [first, filled(first.shape, 1, "ones")], one_step, name="rnn")
    result = tw.compute(outputs.shape, lambda t, i, j: outputs[t, i, j] * 2, name="result")

    def in_numpy(x, w, hidden):
        cell = np.ones_like(hidden)
        outputs = np.empty_like(x)
        for step, row in enumerate(x):
            hidden, cell = np.tanh(hidden @ w + cell + row), cell[:, ::-1] / 2 + hidden
            outputs[step] = hidden
        return outputs * 2

    return [x, w, first], result, in_numpy
