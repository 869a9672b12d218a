"""Gathers a depthwise convolution and its 1x1 neighbours into a `conv_chain`, where a template wants one.

The wide maps between them then stay in cache. Layouts are settled by now, so the convolutions have channels last.
"""

from collections.abc import Sequence

from tilewright.dispatch.rewrites import Chain, Const, Match, OneOf, Op, Pattern, Value, rewrite
from tilewright.graph.fold import number_in
from tilewright.graph.graph import call_of, is_constant
from tilewright.ir import expr
from tilewright.ir.index import volume
from tilewright.ir.rewrite import typical
from tilewright.ir.tensor import Tensor
from tilewright.ops.chains import conv_chain
from tilewright.ops.composite import record
from tilewright.target import Target


def _convolution(op: str, data: Pattern, name: str) -> Op:
    return Op(op, data, Const(), name=name, layout="NHWC", out_layout="NHWC")


def _after(source: Op) -> Chain:
    return Chain(source, f"after {source.name}")


_FIRST = _convolution("conv2d", Value("x"), "first")
_FIRST_PAIR = _convolution("depthwise_conv2d", _after(_FIRST), "depthwise")
_DEPTHWISE = _convolution("depthwise_conv2d", Value("x"), "depthwise")


@rewrite(
    "gather_chain", _convolution("conv2d", OneOf(_after(_FIRST_PAIR), _after(_DEPTHWISE)), "last"), phase="laid_out"
)
def gather_chain(match: Match) -> Tensor | None:
    """All three convolutions, or else the last two."""
    return _gathered(match, ["first", "depthwise", "last"] if "first" in match else ["depthwise", "last"])


@rewrite("gather_first_pair", _FIRST_PAIR, phase="laid_out")
def gather_first_pair(match: Match) -> Tensor | None:
    return _gathered(match, ["first", "depthwise"])


def _gathered(match: Match, names: Sequence[str]) -> Tensor | None:
    """The chain ends at its last convolution, so that the elementwise nodes after that become its epilogue."""
    x = match["x"]
    if is_constant(x) or not _leaves_cache(match[names[0]], match.target):
        return None
    nodes = [node for name in names[:-1] for node in (match[name], *match[f"after {name}"])] + [match.result]
    reads = [source for node in nodes for source in call_of(node).inputs if source not in nodes]
    if not all(map(is_constant, reads[1:])):
        return None
    numbers = {source: number_in(source) for source in reads}
    literals = {y: (expr.const(number, y.dtype), y.shape) for y, number in numbers.items() if number is not None}
    inputs = [source for source in numbers if source not in literals]
    chain = conv_chain(inputs, record(match.result, inputs, literals))
    call_of(chain).label = match.label
    return chain if match.template_for(chain) else None


def _leaves_cache(x: Tensor, target: Target) -> bool:
    """Whether a map is too large to stay in the threads' L2 caches as it is."""
    return typical(volume(x.shape), 1) * x.dtype.bytes >= target.threads * target.cache_bytes[1] // 2
