"""Families of ONNX graphs that can be made with any number of layers.

The first few are ordinary networks. In the others, a size or an index grows with each layer if it is written out.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

END = 2**63 - 1


class Builder:
    """Any operand that is not a tensor's name becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.constants: list[TensorProto] = []
        self._rng = np.random.default_rng(0)

    def input(self, *shape: int | str | None) -> str:
        name = f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def __call__(self, op: str, *operands: Any, **attributes: Any) -> str:
        names = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(op, names, [result := f"t{len(self.nodes)}"], **attributes))
        return result

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape: int) -> Any:
        return self._rng.standard_normal(shape, np.float32) / 4

    def size(self, x: str, axis: int) -> str:
        return self("Gather", self("Shape", x), [axis])

    def join(self, *parts: Any, axis: int = 0) -> str:
        return self("Concat", *parts, axis=axis)

    def model(self, result: str) -> ModelProto:
        outputs = [helper.make_empty_tensor_value_info(result)]
        graph = helper.make_graph(self.nodes, "family", self.inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


Family = Callable[[Builder, int], str]
FAMILIES: dict[str, Family] = {}


def build(name: str, layers: int) -> ModelProto:
    builder = Builder()
    return builder.model(FAMILIES[name](builder, layers))


def family(function: Family) -> Family:
    FAMILIES[function.__name__] = function
    return function


def chain(*shape: int | str) -> Callable[[Callable[[Builder, str], str]], None]:
    """A family that applies one layer again and again, to an input of this shape."""

    def register(layer: Callable[[Builder, str], str]) -> None:
        def repeat(g: Builder, layers: int) -> str:
            x = g.input(*shape)
            for _ in range(layers):
                x = layer(g, x)
            return x

        FAMILIES[layer.__name__] = repeat

    return register


def _filter(shape: Sequence[int]) -> Any:
    return np.full(shape, 1 / np.prod(shape[1:]), np.float32)


@chain("n", 8)
def elementwise(g: Builder, x: str) -> str:
    return g("Tanh", g("Add", x, g.weights(8)))


@chain("n", 8)
def residual(g: Builder, x: str) -> str:
    hidden = g("Relu", g("Gemm", x, g.weights(8, 16), g.weights(16)))
    return g("Tanh", g("Add", x, g("MatMul", hidden, g.weights(16, 8))))


@chain("b", "n", 8)
def transformer(g: Builder, x: str) -> str:
    def heads(perm: Sequence[int]) -> str:
        split = g("Reshape", g("MatMul", x, g.weights(8, 8)), g.join(g.size(x, 0), [-1, 2, 4]))
        return g("Transpose", split, perm=perm)

    scores = g("Softmax", g("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])))
    mixed = g("Transpose", g("MatMul", scores, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    mixed = g("Reshape", mixed, g.join(g.size(x, 0), [-1, 8]))
    return g("LayerNormalization", g("Add", x, mixed), 1 + g.weights(8))


@family
def decoder(g: Builder, layers: int) -> str:
    """Each layer attends to a cache whose length has a name of its own, as some exporters write it."""
    x = g.input("n", 8)
    for layer in range(layers):
        keys, values = (g.join(g.input(f"past{layer}", 8), g("MatMul", x, g.weights(8, 8))) for _ in range(2))
        scores = g("Softmax", g("MatMul", g("MatMul", x, g.weights(8, 8)), g("Transpose", keys)))
        x = g("LayerNormalization", g("Add", x, g("MatMul", scores, values)), 1 + g.weights(8))
    return x


@family
def position_bias(g: Builder, layers: int) -> str:
    x = g.input("b", "n", 8)
    bias = g("Slice", x, g("Neg", g.size(x, 1)), [END], [1])
    for _ in range(layers):
        shape = g.join(g.size(x, 0), [-1, 8])
        x = g("Add", x, g("Reshape", g("Tanh", g("Add", g("Reshape", x, shape), bias)), shape))
    return x


@family
def unnamed_axes(g: Builder, layers: int) -> str:
    x = g.input(None, None)
    for _ in range(layers):
        x = g("Add", x, g.input(None, None))
    return x


@family
def matmul_batches(g: Builder, layers: int) -> str:
    x = g.input(None, 3, 3)
    for _ in range(layers):
        x = g("Tanh", g("MatMul", x, g.input(None, 3, 3)))
    return x


@family
def concat_inputs(g: Builder, layers: int) -> str:
    x = g.input(None, 3)
    for _ in range(layers):
        x = g.join(x, g.input(None, 3))
    return x


@family
def wide_concat(g: Builder, layers: int) -> str:
    return g.join(*(g("Neg", g.input(None, None)) for _ in range(layers + 1)))


@family
def wide_fixed_concat(g: Builder, layers: int) -> str:
    x = g.input(5, 3)
    return g.join(*(g("Add", x, g.weights(3)) for _ in range(layers + 1)), axis=1)


@family
def wide_sum(g: Builder, layers: int) -> str:
    x = g.input("n", 3)
    return g("Sum", *(g("Mul", x, g.weights(3)) for _ in range(layers + 1)))


@family
def unet(g: Builder, layers: int) -> str:
    """On the way up, each level is padded to the size of its skip by shape arithmetic."""
    x = g.input(1, 2, "n")
    skips = []
    for _ in range(layers):
        skips.append(x)
        x = g("MaxPool", x, kernel_shape=[3], strides=[2], pads=[1, 1])
    for skip in reversed(skips):
        x = g("Resize", x, "", np.array([1, 1, 2], np.float32))
        missing = g("Sub", g.size(skip, 2), g.size(x, 2))
        half = g("Div", missing, [2])
        x = g("Add", skip, g("Pad", x, g.join([0, 0], half, [0, 0], g("Sub", missing, half))))
    return x


@family
def scalar_arithmetic(g: Builder, layers: int) -> str:
    x = g.input("n", "m")
    a = g.size(x, 0)
    b = g.size(x, 1)
    for _ in range(layers):
        mixed = g("Mod", g("Add", g("Mul", a, b), [3]), g("Add", g("Abs", a), [5]))
        a, b = g("Where", g("Less", a, mixed), b, g("Max", mixed, g("Div", b, [2]))), a
    return g("Slice", x, [0], a, [0])


@family
def conditions(g: Builder, layers: int) -> str:
    x = g.input("n", "m")
    n = g.size(x, 0)
    holds = g("Less", n, g.size(x, 1))
    for layer in range(layers):
        other = g("Equal", n, [layer])
        holds = g("Or", g("And", holds, g("Not", other)), g("And", g("Not", holds), other))
    return g("Slice", x, [0], g("Where", holds, [1], n), [1])


@family
def constant_arithmetic(g: Builder, layers: int) -> str:
    x = g.input("n", 3)
    width = g("Identity", [0])
    for _ in range(layers):
        width = g("Sub", [1], width)
        x = g("Pad", x, g.join(width, [0, 0, 0]))
    return x


@chain("n", 3)
def slices(g: Builder, x: str) -> str:
    return g("Pad", g("Slice", x, [1], [-1], [0]), [1, 0, 2, 0])


@chain("n", 3)
def halves(g: Builder, x: str) -> str:
    n = g.size(x, 0)
    return g.join(g("Slice", x, g("Div", n, [2]), [END], [0]), g("Slice", x, [0], [END], [0], [2]))


@chain(1, 2, "h", "w")
def strided_convolutions(g: Builder, x: str) -> str:
    return g("Conv", x, _filter([2, 2, 3, 3]), strides=[2, 2], pads=[2] * 4)


@chain(1, 2, "h", "w")
def pool_and_resize(g: Builder, x: str) -> str:
    pooled = g("AveragePool", x, kernel_shape=[3, 3], strides=[3, 3], pads=[1] * 4)
    return g("Resize", pooled, "", np.array([1, 1, 2.5, 3.5], np.float32), mode="linear")


@chain("n", "m")
def tile_and_crop(g: Builder, x: str) -> str:
    tiled = g("Tile", x, g.join([2], g.size(x, 0)))
    return g("Transpose", g("Slice", tiled, [0, 0], [7, 9], [0, 1], [1, 2]))


@chain("n", "m")
def pad_and_reshape(g: Builder, x: str) -> str:
    """The shift of relative attention: rows grow by one, and are cut anew."""
    flat = g("Reshape", g("Pad", x, [0, 0, 0, 1]), [-1])
    rows = g("Add", g.size(x, 0), [1])
    padded = g("Pad", flat, g.join([0], g("Mod", g("Neg", g.size(flat, 0)), rows)))
    return g("Reshape", padded, g.join(rows, [-1]))


@chain(1, 2, "n")
def expand(g: Builder, x: str) -> str:
    """As exporters write `mean.expand(-1, -1, n)`, where the bounds of n do not show that it is not -1."""
    x = g("Conv", g("Pad", x, [0, 0, 0, 0, 0, 1]), _filter([2, 2, 3]), pads=[0, 1])
    shape = g.join([-1, -1], g.size(x, 2))
    shape = g("Where", g("Equal", shape, [-1] * 3), [1] * 3, shape)
    return g("Add", x, g("Expand", g("ReduceMean", x, [2]), shape))


@chain("n")
def ranges(g: Builder, x: str) -> str:
    picked = g("Gather", x, g("Range", 0, g("Squeeze", g.size(x, 0)), 3))
    return g.join(picked, g("Slice", x, [0], [END], [0], [2]), np.array([1], np.float32))


@chain("n", 3)
def diamonds(g: Builder, x: str) -> str:
    return g("Max", g("Neg", x), g("Add", x, g("Neg", x)))


@chain(6, 6)
def transposed_diamonds(g: Builder, x: str) -> str:
    return g("Max", x, g("Transpose", g("Slice", x, [-1], [-END], [0], [-1])))


@chain(17, 3)
def rolls(g: Builder, x: str) -> str:
    return g.join(g("Slice", x, [5], [END], [0]), g("Slice", x, [0], [5], [0]))


@chain(5, 6, 7)
def shuffles(g: Builder, x: str) -> str:
    return g("Reshape", g("Transpose", x, perm=[2, 1, 0]), [5, 6, 7])


@chain("a", "b", "c")
def open_shuffles(g: Builder, x: str) -> str:
    return g("Reshape", g("Transpose", x, perm=[2, 1, 0]), g("Shape", x))


@chain("n", 3)
def reflections(g: Builder, x: str) -> str:
    return g("Pad", g("Pad", x, [1, 0, 1, 0], mode="edge"), [1, 0, 2, 0], mode="reflect")


@chain(12, 3)
def repeats(g: Builder, x: str) -> str:
    third = g("Slice", x, [1], [END], [0], [3])
    return g.join(third, third, third)


@chain(6, 2)
def gathers(g: Builder, x: str) -> str:
    return g("Reshape", g("Gather", g("Reshape", x, [4, 3]), [2, -1, 0, 1]), [6, 2])


@chain("n", 2)
def sizes_from_data(g: Builder, x: str) -> str:
    end = g("ArgMax", g("ReduceSum", x, [1], keepdims=0))
    return g("Pad", g("Slice", x, [0], g("Add", end, [1]), [0]), [1, 0, 0, 0])


@chain("n", 2)
def branches(g: Builder, x: str) -> str:
    def branch(op: str) -> Any:
        name = f"{op}{len(g.nodes)}"
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)]
        return helper.make_graph([helper.make_node(op, [x], [name])], name, [], outputs)

    x = g.join(g("Slice", x, [0], [END], [0], [2]), g("Slice", x, [1], [END], [0], [3]))
    is_positive = g("Greater", g("ReduceSum", x, keepdims=0), np.float32(0))
    return g("If", is_positive, then_branch=branch("Neg"), else_branch=branch("Abs"))
