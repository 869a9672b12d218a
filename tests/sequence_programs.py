"""Random ONNX models that build and read sequences, in branches and loops too."""

from onnx import TensorProto, helper

from shape_programs import FLOATS, ShapeProgram

_SEQUENCE = helper.make_sequence_type_proto(FLOATS)


class SequenceProgram(ShapeProgram):
    """Each step at the top makes a sequence of matrices, changes it a few times, and reads a tensor out of it."""

    def _step(self, tensor=None, keeps_rank=False):
        sequence = self._new_sequence()
        for _ in range(self.random.randint(1, 3)):
            sequence = self._changed(sequence)
        self._tensors.append((self._read(sequence), 2))
        return self._tensors[-1]

    def _change_rank(self, tensor):
        return self._node("Squeeze", tensor[0])

    def _matrix(self):
        name = self._like(2)
        if self.random.random() < 0.5:
            return name
        return self._node("Slice", name, self._constant([0]), self._number(), self._constant([0]))

    def _position(self):
        return self._node("Squeeze", self._number(1))

    def _new_sequence(self):
        kind = self.random.choice(["empty", "listed", "rows", "chunks"])
        if kind == "empty":
            return self._node("SequenceEmpty")
        if kind == "listed":
            return self._node("SequenceConstruct", *(self._matrix() for _ in range(self.random.randint(1, 3))))
        chunk = [self._node("Abs", self._position())] if kind == "chunks" else []
        return self._node("SplitToSequence", self._like(2), *chunk, axis=self.random.randrange(2))

    def _changed(self, sequence):
        kinds = ["append", "append", "insert", "erase", "pop", "copy", *["branch", "loop", "map"] * (self._depth < 2)]
        match self.random.choice(kinds):
            case "append":
                return self._node("SequenceInsert", sequence, self._matrix())
            case "insert":
                return self._node("SequenceInsert", sequence, self._matrix(), self._position())
            case "erase":
                return self._node("SequenceErase", sequence, self._position())
            case "pop":
                return self._node("SequenceErase", sequence)
            case "copy":
                element = self._node("Neg", self._node("SequenceAt", sequence, self._position()))
                return self._node("SequenceInsert", sequence, element)
            case "branch":
                return self._changed_in_a_branch(sequence)
            case "loop":
                return self._repeated(sequence, _SEQUENCE, self._changed)
        return self._mapped(sequence)

    def _changed_in_a_branch(self, sequence):
        def outputs():
            return [(self._changed(sequence), _SEQUENCE)]

        branches = {name: self._subgraph([], outputs) for name in ("then_branch", "else_branch")}
        return self._node("If", self._condition(), **branches)

    def _mapped(self, sequence):
        element = self._name()

        def outputs():
            doubled = self._node("Concat", element, self._node("Neg", element), axis=self.random.randrange(2))
            return [(doubled, FLOATS)]

        body = self._subgraph([helper.make_value_info(element, FLOATS)], outputs)
        return self._node("SequenceMap", sequence, body=body)

    def _read(self, sequence):
        kind = self.random.choice(["element", "element", "joined", "length"])
        if kind == "element":
            return self._node("SequenceAt", sequence, self._position())
        if kind == "length":
            return self._node(
                "Mul", self._like(2), self._cast(self._node("SequenceLength", sequence), TensorProto.FLOAT)
            )
        # Each element becomes a column, so that they can be joined whatever their shapes.
        element = self._name()
        inputs = [helper.make_value_info(element, FLOATS)]
        body = self._subgraph(inputs, lambda: [(self._node("Flatten", element, axis=2), FLOATS)])
        return self._node("ConcatFromSequence", self._node("SequenceMap", sequence, body=body), axis=0)
