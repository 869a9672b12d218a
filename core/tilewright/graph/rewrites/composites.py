"""A composite operator that no template takes whole falls apart into the operators that it is made of."""

from tilewright.dispatch.rewrites import Match, Op, rewrite
from tilewright.graph.graph import call_of
from tilewright.ir.tensor import Tensor


@rewrite("fall_apart", Op(None))
def fall_apart(match: Match) -> dict[Tensor, Tensor] | None:
    """The parts can then find templates of their own, and join their neighbours' kernels."""
    call = call_of(match.result)
    if not call.definition.operator.is_composite or match.template_for(match.result):
        return None
    parts = call.definition.results(call.inputs)
    return {old: new for old, new in zip(call.outputs, parts, strict=True) if old.call is call and match.readers(old)}
