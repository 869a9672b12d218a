"""Random ONNX models whose bounds, pads, steps, repeats and shapes are worked out from sizes and from data."""

import itertools
import random

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

INT64 = np.iinfo(np.int64)
FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
_BOOLS = helper.make_tensor_type_proto(TensorProto.BOOL, None)
_EXTREMES = (INT64.min, INT64.min + 1, -(2**31), 2**31 - 1, INT64.max - 1, INT64.max)
_DATA_LENGTH = 4
_REFUSALS = (
    onnxruntime_errors.Fail,
    onnxruntime_errors.InvalidArgument,
    onnxruntime_errors.InvalidGraph,
    onnxruntime_errors.RuntimeException,
)


class ShapeProgram:
    """A model of a few steps. Each step moves the elements of a float tensor, as some lists of integers say."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._counter = itertools.count()
        self._nodes = []
        self._weights = []
        self._tensors = [("x", 2), ("z", 2)]
        """The name and the rank of each float tensor that is in scope."""
        self._numbers = []
        """The integer vectors of one element that are in scope."""
        self._depth = 0
        self.axis_names = {"x": ["a", self.random.choice(["b", "b", "a", 4])]}
        self.axis_names["z"] = [self.random.choice(["a", "c", None]), self.random.choice(["b", "d"])]
        outputs = [self._step() for _ in range(self.random.randint(1, 3))]
        if self.random.random() < 0.2:
            outputs.append((self._change_rank(outputs[-1]), None))
        inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in self.axis_names.items()]
        for name, kind in [("longs", TensorProto.INT64), ("ints", TensorProto.INT32), ("floats", TensorProto.FLOAT)]:
            inputs.append(helper.make_tensor_value_info(name, kind, [_DATA_LENGTH]))
        infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name, _ in outputs]
        graph = helper.make_graph(self._nodes, "shapes", inputs, infos, self._weights)
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    def feeds(self):
        """Return random inputs. More often than not, axes of one name have one size."""
        sizes = {}
        are_names_true = self.random.random() < 0.6
        feeds = {}
        for name, axes in self.axis_names.items():
            shape = []
            for axis in axes:
                size = axis if isinstance(axis, int) else self.random.choice([0, 1, 1, 2, 2, 3, 4, 4, 5, 6, 7])
                shape.append(sizes.setdefault(axis, size) if are_names_true else size)
            feeds[name] = np.arange(1, np.prod(shape) + 1, dtype="f").reshape(shape) * (1 if name == "x" else -1)
        small = [self.random.choice([-7, -3, -2, -1, -1, 0, 0, 1, 1, 2, 2, 3, 4, 6]) for _ in range(3 * _DATA_LENGTH)]
        longs, ints, floats = np.reshape(small, (3, -1))
        return feeds | {"longs": longs, "ints": ints.astype("i"), "floats": floats.astype("f") * np.float32(0.75)}

    def runs(self, count, tries=60):
        """Return up to `count` feeds that ONNX Runtime takes, each with its results, and one that it refuses."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_mem_reuse = False  # It would trust the names of the axes.
        try:
            session = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
        except _REFUSALS:
            return []
        taken = []
        refused = []
        for _ in range(tries):
            feeds = self.feeds()
            try:
                taken.append((feeds, session.run(None, feeds)))
            except _REFUSALS:
                refused = [(feeds, None)]
            if len(taken) == count:
                break
        return taken[:1] + refused + taken[1:] if taken else []

    def _name(self):
        return f"t{next(self._counter)}"

    def _node(self, op, *inputs, **attributes):
        name = self._name()
        self._nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def _constant(self, values, dtype=np.int64):
        self._weights.append(numpy_helper.from_array(np.array(values, dtype), self._name()))
        return self._weights[-1].name

    def _cast(self, name, to=TensorProto.INT64):
        return self._node("Cast", name, to=to)

    def _size(self, tensor=None, axis=None):
        name, rank = tensor or self.random.choice(self._tensors)
        axis = self.random.randrange(rank) if axis is None else axis
        return self._node("Gather", self._node("Shape", name), self._constant([axis]))

    def _number(self, depth=0):
        """Return a small integer, as a vector of one element."""
        choose = self.random.choice
        kind = choose(["constant", "size", "size", "data", "again", *["integers", "integers", "floats"] * (depth < 2)])
        if kind == "again" and self._numbers:
            return choose(self._numbers)
        if kind == "size":
            number = self._size()
        elif kind == "data":
            at = self._constant([self.random.randrange(_DATA_LENGTH)])
            number = self._cast(self._node("Gather", choose(["longs", "ints", "floats"]), at))
        elif kind == "integers":
            number = self._integer_arithmetic(self._number(depth + 1), depth)
        elif kind == "floats":
            factor = self._constant([choose([-1.5, -0.5, 0.25, 0.5, 1, 1.5])], "f")
            scaled = self._node("Mul", self._cast(self._number(depth + 1), TensorProto.FLOAT), factor)
            number = self._cast(self._node(choose(["Floor", "Ceil", "Round", "Identity"]), scaled))
        else:
            return self._constant([choose([-3, -1, -1, 0, 0, 1, 1, 2, 2, 3])])
        self._numbers.append(number)
        return number

    def _integer_arithmetic(self, left, depth):
        op = self.random.choice(["Add", "Sub", "Sub", "Min", "Max", "Mul", "Div", "Mod", "Neg", "Abs", "Where"])
        if op in ("Neg", "Abs"):
            return self._node(op, left)
        if op in ("Mul", "Div", "Mod"):
            attributes = {"fmod": self.random.randint(0, 1)} if op == "Mod" else {}
            return self._node(op, left, self._constant([self.random.choice([-2, 2, 3])]), **attributes)
        if op == "Where":
            return self._node(op, self._condition(depth + 1), left, self._number(depth + 1))
        return self._node(op, left, self._number(depth + 1))

    def _condition(self, depth=0):
        return self._node(self.random.choice(["Less", "Equal", "Greater"]), self._number(depth + 1), self._number(2))

    def _bound(self):
        if self.random.random() > 0.25:
            return self._number()
        extreme = self._constant([self.random.choice(_EXTREMES)])
        return (
            extreme if self.random.random() < 0.6 else self._node("Where", self._condition(), extreme, self._number())
        )

    def _list(self, numbers):
        return self._node("Concat", *numbers, axis=0)

    def _step(self, tensor=None, keeps_rank=False):
        """Add one step, and return its result."""
        tensor = tensor or self.random.choice([*self._tensors, *self._tensors[-1:] * 2])
        steps = [self._slice] * 3 + [self._pad] * 2 + [self._tile, self._split, self._concat, self._add, self._gather]
        steps += [self._expand, self._top, self._sum]
        if not keeps_rank:
            steps += [self._reshape] * 3 + [self._range, self._fill]
        if self._depth < 2:
            steps += [self._branch, self._branch, self._loop, self._loop]
        self._tensors.append(self.random.choice(steps)(*tensor))
        return self._tensors[-1]

    def _slice(self, x, rank):
        axes = self.random.sample(range(-rank, 0), self.random.randint(1, min(rank, 2)))
        starts = self._list([self._bound() for _ in axes])
        ends = self._list([self._bound() for _ in axes])
        fixed = [self._constant([self.random.choice([1, 1, 2, -1, -2])]) for _ in axes]
        steps = self._list([step if self.random.random() < 0.7 else self._number() for step in fixed])
        # ONNX Runtime takes the largest integers to mean the far end even going backward, which ONNX does not.
        ends = self._node("Min", ends, self._constant([INT64.max - 1]))
        is_far = self._node("Equal", ends, self._constant([2**31 - 1]))
        ends = self._node("Where", is_far, self._constant([2**31]), ends)
        return self._node("Slice", x, starts, ends, self._constant(axes), steps), rank

    def _pad(self, x, rank):
        axis = self.random.randrange(rank)
        pads = [self._number() if n % rank == axis else self._constant([0]) for n in range(2 * rank)]
        mode = self.random.choice(["constant", "constant", "edge", "reflect", "wrap"])
        # ONNX Runtime reads stray memory if the negative pads take more than the axis has.
        spare = self._node("Sub", self._size((x, rank), axis), self._constant([1]))
        least = self._node("Neg", self._node("Div", spare, self._constant([2])))
        for n in (axis, rank + axis):
            pads[n] = self._node("Max", pads[n], least)
        return self._node("Pad", x, self._list(pads), mode=mode), rank

    def _tile(self, x, rank):
        axis = self.random.randrange(rank)
        repeats = [self._number() if n == axis else self._constant([1]) for n in range(rank)]
        return self._node("Tile", x, self._list(repeats)), rank

    def _split(self, x, rank):
        axis = self.random.randrange(rank)
        first = self._number()
        sizes = self._list([first, self._node("Sub", self._size((x, rank), axis), first)])
        parts = [self._name(), self._name()]
        self._nodes.append(helper.make_node("Split", [x, sizes], parts, axis=axis))
        return self.random.choice(parts), rank

    def _like(self, rank):
        return self.random.choice([name for name, other in self._tensors if other == rank])

    def _concat(self, x, rank):
        # The parts must agree, since ONNX Runtime leaves stray memory in the place of an empty one that does not.
        axis = self.random.randrange(rank)
        parts = [x, self._node("Slice", x, self._number(), self._number(), self._constant([axis]))]
        return self._node("Concat", *self.random.sample(parts, 2), axis=axis), rank

    def _add(self, x, rank):
        return self._node("Add", x, self._like(rank)), rank

    def _sum(self, x, rank):
        return self._node("ReduceSum", x, self._constant([self.random.randrange(rank)])), rank

    def _gather(self, x, rank):
        return self._node("Gather", x, self._integers(), axis=self.random.randrange(rank)), rank

    def _top(self, x, rank):
        values = self._name()
        axis = self.random.randrange(rank)
        self._nodes.append(helper.make_node("TopK", [x, self._number()], [values, self._name()], axis=axis))
        return values, rank

    def _expand(self, x, rank):
        shape = [self._number() if self.random.random() < 0.5 else self._constant([1]) for _ in range(rank)]
        return self._node("Expand", x, self._list(shape)), rank

    def _reshape(self, x, rank):
        new_rank = self.random.randint(1, 3)
        shape = [self._number() if self.random.random() < 0.6 else self._size((x, rank)) for _ in range(new_rank)]
        if self.random.random() < 0.15:  # ONNX does not allow a -1 beside a 0 that means itself.
            return self._node("Reshape", x, self._node("Abs", self._list(shape)), allowzero=1), new_rank
        if self.random.random() < 0.8:
            shape[self.random.randrange(new_rank)] = self._constant([-1])
        return self._node("Reshape", x, self._list(shape)), new_rank

    def _integers(self):
        step = self._number() if self.random.random() < 0.4 else self._constant([self.random.choice([1, 1, 2, -1])])
        return self._node("Range", *(self._node("Squeeze", n) for n in (self._number(), self._number(), step)))

    def _range(self, x, rank):
        return self._cast(self._integers(), TensorProto.FLOAT), 1

    def _fill(self, x, rank):
        one = numpy_helper.from_array(np.float32([1]))
        return self._node("ConstantOfShape", self._list([self._number(), self._number()]), value=one), 2

    def _subgraph(self, inputs, make_outputs):
        """Return a graph of the nodes that `make_outputs` adds. It returns the name and the type of each output."""
        outer = self._nodes, self._tensors, self._numbers
        self._nodes, self._tensors, self._numbers = [], [*self._tensors], [*self._numbers]
        self._depth += 1
        outputs = [helper.make_value_info(name, kind) for name, kind in make_outputs()]
        graph = helper.make_graph(self._nodes, self._name(), inputs, outputs)
        self._depth -= 1
        self._nodes, self._tensors, self._numbers = outer
        return graph

    def _branch(self, x, rank, keeps_rank=True):
        def outputs():
            return [(self._step((x, rank), keeps_rank)[0], FLOATS)]

        branches = {name: self._subgraph([], outputs) for name in ("then_branch", "else_branch")}
        return self._node("If", self._condition(), **branches), rank

    def _loop(self, x, rank):
        def change(carried):
            self._tensors.append((carried, rank))
            return self._step((carried, rank), keeps_rank=True)[0]

        return self._repeated(x, FLOATS, change), rank

    def _repeated(self, start, kind, change):
        """Add a loop that carries one value of this type. `change` adds the nodes of an iteration."""
        iteration, going, carried = self._name(), self._name(), self._name()
        inputs = [
            helper.make_tensor_value_info(iteration, TensorProto.INT64, []),
            helper.make_tensor_value_info(going, TensorProto.BOOL, []),
            helper.make_value_info(carried, kind),
        ]

        def outputs():
            self._numbers += [self._node("Unsqueeze", iteration, self._constant([0]))] * 3
            return [(self._node("Identity", going), _BOOLS), (change(carried), kind)]

        count = self._node("Squeeze", self._node("Min", self._number(), self._constant([2])))
        return self._node("Loop", count, self._constant(True, bool), start, body=self._subgraph(inputs, outputs))

    def _change_rank(self, tensor):
        """Add a last step, whose rank only a run can tell."""
        if self.random.random() < 0.5:
            return self._node("Squeeze", tensor[0])
        return self._branch(*tensor, keeps_rank=False)[0]
