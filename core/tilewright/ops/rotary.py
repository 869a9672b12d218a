"""Rotary position embeddings."""

from tilewright.errors import Error
from tilewright.ir import expr, index
from tilewright.ir.compute import compute, require, require_shape
from tilewright.ir.expr import Expr
from tilewright.ir.index import Index, as_index
from tilewright.ir.tensor import Tensor
from tilewright.ops.broadcast import broadcast_positions
from tilewright.ops.definition import operator, require_floats


@operator()
def rotary(x: Tensor, cosines: Tensor, sines: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotate pairs of features of `x`, which is (batch, tokens, heads, width), by an angle for each token and pair.

    The cosines and the sines are (batch or 1, tokens, pairs). A pair is two neighbours if `interleaved`, and otherwise
    one feature from each half of those that are rotated. Any features after the pairs stay as they are.
    """
    for operand in (x, cosines, sines):
        require_floats("rotary", operand)
    if (x.ndim, cosines.ndim) != (4, 3):
        shapes = f"{list(x.shape)} and {list(cosines.shape)}"
        raise Error(f"rotary: it takes (batch, tokens, heads, width) and (batch or 1, tokens, pairs), got {shapes}")
    batch, tokens, _, width = x.shape
    entries, _, pairs = cosines.shape
    checks = require_shape(cosines.shape, [entries, tokens, pairs], "rotary: the cosines")
    checks += require_shape(sines.shape, cosines.shape, "rotary: the sines")
    checks.append(require(expr.equal(entries, 1) | expr.equal(entries, batch), "rotary: the batches differ"))
    checks.append(require(2 * as_index(pairs) <= width, f"rotary: {pairs} pairs do not fit in {width} features"))
    wide = x.dtype.widened

    def element(entry: Index, token: Index, head: Index, feature: Index) -> Expr:
        own = x[entry, token, head, feature]
        if pairs == 0:
            return own
        rotated = feature if 2 * pairs == width else index.minimum(feature, 2 * pairs - 1)
        pair, member = (rotated // 2, rotated % 2) if interleaved else (rotated % pairs, rotated // pairs)
        partner = 2 * pair + 1 - member if interleaved else pair + (1 - member) * pairs
        angle = *broadcast_positions([entries], [batch], [entry]), token, pair
        sine = sines[angle].astype(wide)
        crossed = x[entry, token, head, partner].astype(wide) * expr.where(member < 1, -sine, sine)
        turned = own.astype(wide) * cosines[angle].astype(wide) + crossed
        return expr.where(feature < 2 * pairs, turned.astype(x.dtype), own)

    return compute(x.shape, element, name="rotary", checks=checks, in_bounds=True)
