"""The state that all the graphs, subgraphs and functions of one model share while it is imported."""

import functools
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field

from tilewright.dispatch.front_end import ReadOptions
from tilewright.ir.expr import Expr
from tilewright.ir.index import Dim, Index, as_index, given_dims
from tilewright.ir.tensor import Array, Tensor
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
    options: ReadOptions
    counted: dict[Hashable, Index] = field(default_factory=dict)
    """The sizes that a run reads from data, by what they are read from."""
    assumed: dict[Expr, None] = field(default_factory=dict)
    """The conditions on the inputs' sizes that the graph is right for, in order."""
    decided: dict[Tensor, Array] = field(default_factory=dict)
    """The values that the run being compiled for has been asked."""
    always_computed: Container[Tensor] | None = None
    """Inside a subgraph that may not run: the tensors from before it. It is None outside any such subgraph."""
    is_fixed: dict[Tensor, bool] = field(default_factory=dict)
    """For each result so far, whether it will be folded to a constant."""
    orders: Orders = field(default_factory=Orders)
    draws: Draws = field(default_factory=Draws)
    folded: int = 0
    """By how many elements the folded constants exceed the constants that they are made from."""
    controls: int = 0
    """How many branches and loops have been kept for a run to decide on."""
    subgraph_nodes: int = 0

    @functools.cached_property
    def input_dims(self) -> set[Dim]:
        """The sizes that a run takes from the shapes of its inputs."""
        return given_dims(used for x in self.inputs.values() for size in x.shape for used in as_index(size).uses)
