"""What the converters of ONNX Runtime's operators share in reading their inputs."""

from tilewright import ops
from tilewright.errors import Error
from tilewright.ir.index import Size
from tilewright.ir.tensor import Tensor
from tilewright.onnx.lists import read_sizes
from tilewright.onnx.node import Node
from tilewright.ops.elementwise import converted


def widened(x: Tensor) -> Tensor:
    """Convert a 16-bit float to float32, so that an operator of several steps rounds only its result."""
    return converted(x, x.dtype.widened)


def with_rank(x: Tensor, what: str, *ranks: int) -> Tensor:
    """Return `x`, which must have one of these ranks. `what` names it in the error."""
    if x.ndim not in ranks:
        raise Error(f"its {what} must have {' or '.join(map(str, ranks))} axes, but has the shape {list(x.shape)}")
    return x


def plus_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """Add a vector along the last axis, if there is one. The sum of 16-bit floats is float32."""
    return widened(x) if bias is None else ops.bias_add(widened(x), widened(bias), -1)


def positive_attribute(node: Node, name: str) -> int:
    """Read a required attribute that counts something."""
    count = node.attribute(name, int)
    if count < 1:
        raise Error(f"its {name} must be positive, not {count}")
    return count


def read_size(node: Node, name: str, position: int) -> Size:
    """Read an input that holds one size. If it comes from data, each run reads it back."""
    values = read_sizes(node, name, position, required=True)
    if len(values) != 1:
        raise Error(f"its {name} must be one integer, not {values}")
    return values[0]


def refuse_inputs(node: Node, **positions: int) -> None:
    """Refuse the node if it has any of these inputs, which ONNX Runtime's CPU provider does not take either."""
    for name, position in positions.items():
        if node.optional(position) is not None:
            raise Error(f"its input '{name}' is for ONNX Runtime's GPU providers; export the model for a CPU")


def refuse_attributes(node: Node, **defaults: int) -> None:
    """Refuse the node unless these attributes have their defaults. ONNX Runtime's CPU provider honours no others."""
    for name, default in defaults.items():
        if node.attribute(name, int, default) != default:
            raise Error(f"its attribute '{name}' is for ONNX Runtime's GPU providers; export the model for a CPU")
