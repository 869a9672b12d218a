"""The state that all the graphs, subgraphs and functions of one model share while it is imported."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.ir.index import Size
from tilewright.ir.tensor import Tensor
from tilewright.onnx.draws import Draws
from tilewright.onnx.functions import FunctionKey
from tilewright.onnx.order import Orders
from tilewright.onnx.protos import FunctionProto
from tilewright.onnx.tensors import StoredTensors


@dataclass
class Shared:
    """What all the scopes of one model share."""

    weights: StoredTensors
    functions: Mapping[FunctionKey, FunctionProto]
    inputs: Mapping[str, Tensor]
    counted: dict[Tensor, list[Size]] = field(default_factory=dict)
    """The sizes that a run reads from each tensor."""
    is_fixed: dict[Tensor, bool] = field(default_factory=dict)
    """For each result so far, whether it will be folded to a constant."""
    orders: Orders = field(default_factory=Orders)
    draws: Draws = field(default_factory=Draws)
    folded: int = 0
    """By how many elements the folded constants exceed the constants that they are made from."""
    controls: int = 0
    """How many branches and loops have been kept for a run to decide on."""
    subgraph_nodes: int = 0
