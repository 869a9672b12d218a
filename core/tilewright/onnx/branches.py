"""The converter for `If`. A branch that is known while compiling is written out in place."""

from tilewright.errors import Error
from tilewright.graph.control import Conditional, Malformed
from tilewright.ir.dtype import DType
from tilewright.onnx.node import Node, converts
from tilewright.onnx.packing import pack_branches
from tilewright.onnx.protos import GraphProto
from tilewright.onnx.questions import decide
from tilewright.onnx.subgraphs import apart, known_value, one_value
from tilewright.onnx.values import Value
from tilewright.runtime.undecided import Undecided


@converts("If")
def _if(node: Node) -> tuple[Value, ...]:
    branches = [node.attribute(name, GraphProto) for name in ("else_branch", "then_branch")]
    if len(branches[0].output) != len(branches[1].output):
        raise Error("its branches must have the same number of outputs")
    condition = one_value(node[0], "condition", DType.BOOL)
    if (taken := known_value(condition)) is not None:
        return tuple(node.scope.subgraph(branches[taken], []))
    choice = Conditional(node.label, {*node.scope.shared.is_fixed})
    results = []
    try:
        for branch in branches:
            with apart(node):
                results.append(node.scope.subgraph(branch, []))
        packed = pack_branches(results[0], results[1], choice.is_settled)
        return tuple(packed.unpack(choice.define(condition, packed.otherwise, packed.then)))
    except (Undecided, Malformed):
        raise
    except Error as problem:
        # The branches differ in rank, or one of them is wrong for these shapes, or needs a value of its own decided.
        (taken,) = decide(node.scope.shared, condition, f"{problem}. So its condition")
    return tuple(node.scope.subgraph(branches[taken], []))
