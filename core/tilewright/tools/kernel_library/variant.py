"""One kernel of a library: what is fixed about it, its name, and its graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright import ops
from tilewright.graph import Graph
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, dim
from tilewright.ir.tensor import Tensor, placeholder
from tilewright.ops.elementwise import converted

OPS = ("conv2d", "depthwise_conv2d", "deconv2d", "depthwise_deconv2d")
DTYPES = ("float32", "float16", "bfloat16", "float64")
TILES = ("rows", "vectors", "strip")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": ops.relu,
    "relu6": lambda x: ops.clip(x, 0, 6),
    "sigmoid": ops.sigmoid,
}


@dataclass(frozen=True)
class KernelVariant:
    """One kernel's fixed parameters. The fields are the spec's keys, in the order of the header's struct."""

    op: str
    window: tuple[int, int]
    strides: tuple[int, int] = (1, 1)
    dilations: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)
    """Top, left, bottom and right."""
    multiplier: int = 1
    bias: bool = False
    activation: str = "none"
    dtype: str = "float32"
    compute_dtype: str = "float32"
    tiles: tuple[int, int, int] = (0, 0, 0)
    """A value for each knob in `TILES`. A 0 leaves that knob to the template."""

    @property
    def is_depthwise(self) -> bool:
        return self.op.startswith("depthwise")

    @property
    def config(self) -> dict[str, int]:
        return {knob: size for knob, size in zip(TILES, self.tiles, strict=True) if size}

    @property
    def name(self) -> str:
        """A name that no other variant has.

        It shows every field that is not at its default, with letters between numbers.
        """
        parts = [
            self.op,
            self.dtype,
            "k{}x{}_s{}x{}_d{}x{}".format(*self.window, *self.strides, *self.dilations),
            "t{}l{}b{}r{}".format(*self.pads),
            "" if self.multiplier == 1 else f"m{self.multiplier}",
            "bias" if self.bias else "",
            "" if self.activation == "none" else self.activation,
            "" if self.compute_dtype == self.dtype else f"in_{self.compute_dtype}",
            *(f"{knob}{size}" for knob, size in self.config.items()),
        ]
        return "_".join(filter(None, parts))

    def graph(self, sizes: Sequence[Size] = (), weights: Tensor | None = None) -> Graph:
        """The kernel as a graph.

        `sizes` are batch, channels, height, width and filters, which are otherwise all open.
        """
        batch, channels, height, width, filters = sizes or map(dim, ("batch", "channels", "height", "width", "filters"))
        leading = [filters, channels] if self.op == "conv2d" else [channels, filters]
        if self.is_depthwise:
            leading = [channels, self.multiplier]
            filters = channels * self.multiplier
        inputs = [placeholder([batch, channels, height, width], self.dtype, "input")]
        if weights is None:
            inputs.append(weights := placeholder([*leading, *self.window], self.dtype, "weights"))

        exact = DType(self.compute_dtype)
        x, w = (converted(operand, exact) for operand in (inputs[0], weights))
        options: dict[str, Any] = {"stride": self.strides, "dilation": self.dilations, "padding": self.pads}
        options["out_dtype"] = exact.widened
        if "deconv" in self.op:
            y = ops.conv2d_transpose(x, w, groups=channels if self.is_depthwise else 1, **options)
        else:
            y = ops.depthwise_conv2d(x, w, **options) if self.is_depthwise else ops.conv(x, w, **options)
        if self.bias:
            inputs.append(placeholder([filters], self.dtype, "bias"))
            y = ops.bias_add(y, converted(converted(inputs[-1], exact), y.dtype))
        y = converted(ACTIVATIONS[self.activation](y), exact)
        return Graph(inputs, {"output": converted(y, DType(self.dtype))})
