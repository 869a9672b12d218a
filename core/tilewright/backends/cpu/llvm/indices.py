"""Instructions for indices and addresses. Terms are added outermost loop first, so that partial sums hoist."""

from collections.abc import Callable

from tilewright.backends.cpu.llvm.builder import FALSE, TRUE, Builder, Value, i64, memory_type, vector_literal
from tilewright.ir.index import Atom, Binary, Checked, Index, Named, ProductAtom, Terms, definitions, is_checked
from tilewright.ir.kernel import Buffer, Lane, no_checks

RangeCheck = Callable[[Checked], Value]
"""Emits the check of an index from data, and gives the index's value."""
_MASK_LIMIT = 1 << 30


class Indices:
    """Emits the values of indices.

    The caller must have the builder remember each variable's and each size's value, with the atom as the key.
    """

    def __init__(self, code: Builder) -> None:
        self.code = code

    def value(self, index: Index, check: RangeCheck = no_checks) -> Value:
        total = None
        for term in self._terms(index.terms, check):
            total = term if total is None else self.code.binary("add nsw", total, term)
        if total is None:
            return i64(index.const)
        return self.code.binary("add nsw", total, i64(index.const)) if index.const else total

    def is_negative(self, index: Index, check: RangeCheck = no_checks) -> Value:
        """Emit the test of a guard. It gives a mask if the guard varies by lane."""
        if index.lo >= 0 or index.hi < 0:
            return TRUE if index.hi < 0 else FALSE
        lane = next((atom for atom, _ in index.terms if isinstance(atom, Lane)), None)
        step = None if lane is None else index.coefficient(lane)
        if lane is None or step is None or abs(step) * lane.hi >= _MASK_LIMIT or is_checked(index):
            return self.code.binary("icmp slt", self.value(index - index.const, check), i64(-index.const))
        lanes = lane.extent.const
        limit = lane.index * step - index
        if not limit.terms:
            return vector_literal("i1", [n * step < limit.const for n in range(lanes)])
        # With the limit clamped, one comparison of 32-bit lanes makes the mask.
        capped = self.code.intrinsic("smin", self.value(limit), i64(_MASK_LIMIT))
        clamped = self.code.intrinsic("smax", capped, i64(-_MASK_LIMIT))
        steps = vector_literal("i32", [n * step for n in range(lanes)])
        return self.code.binary("icmp slt", steps, self.code.convert("trunc", clamped, "i32"))

    def address(self, buffer: Buffer, terms: Terms, const: int, check: RangeCheck = no_checks) -> Value:
        """The address of the element at the sum of `terms` and `const`."""
        pointer = self.code.known.get((buffer, terms))
        if pointer is None:
            pointer = self.advance(self.code.known[buffer], buffer, terms, 0, check)
            if not any(is_checked(atom) for atom, _ in terms):
                self.code.remember((buffer, terms), pointer)
        return self.code.offset(pointer, memory_type(buffer.dtype), i64(const))

    def advance(self, pointer: Value, buffer: Buffer, terms: Terms, const: int, check: RangeCheck) -> Value:
        """Move a pointer into `buffer` by the sum of `terms` and `const` elements."""
        code = self.code
        element = memory_type(buffer.dtype)
        for count in self._terms(terms, check):
            pointer = code.offset(pointer, element, count)
            if buffer.scope != "local":  # LLVM must still know that these alias nothing else.
                pointer = code.opaque_if_outer(pointer)
        return code.offset(pointer, element, i64(const))

    def _terms(self, terms: Terms, check: RangeCheck) -> list[Value]:
        """The value of each term. Scalars come first, outermost loop first, and then vectors."""
        atoms = sorted(((self.atom(atom, check), coef) for atom, coef in terms), key=lambda t: (t[0].lanes, t[0].depth))
        return [value if coef == 1 else self.code.binary("mul nsw", value, i64(coef)) for value, coef in atoms]

    def atom(self, atom: Atom, check: RangeCheck) -> Value:
        if value := self.code.known.get(atom):
            return value
        if isinstance(atom, Lane):
            return vector_literal("i64", range(atom.extent.const))
        if isinstance(atom, Checked):
            return check(atom)
        if isinstance(atom, Named):
            for size in definitions([atom], self.code.known):
                self.code.remember(size, self.value(size.definition))
            return self.code.known[atom]
        if isinstance(atom, ProductAtom):
            factors = sorted((self.atom(factor, check) for factor in atom.factors), key=lambda factor: factor.depth)
            value = self.code.fold("mul nsw", factors)
        else:
            assert isinstance(atom, Binary), f"'{atom.index}' is not defined here"
            value = self._binary(atom, self.value(atom.a, check), self.value(atom.b, check))
            # Otherwise LLVM's strength reduction looks inside, and may work the value out again in the inner loop.
            value = self.code.pure("i64", value.lanes, f"freeze {value}", value)
        return value if is_checked(atom) else self.code.remember(atom, value)

    def _binary(self, atom: Binary, a: Value, b: Value) -> Value:
        code = self.code
        if atom.op in ("min", "max"):
            return code.intrinsic(f"s{atom.op}", a, b)
        if atom.b.lo < 1:
            b = code.intrinsic("smax", b, i64(1))
        if atom.a.lo >= 0:
            op = "udiv" if atom.op == "div" else "urem"
            if max(atom.a.hi, atom.b.hi) >= 2**31:
                return code.binary(op, a, b)
            narrow = [code.convert("trunc", v, "i32") if v.ref[0] in "%<" else Value("i32", v.ref) for v in (a, b)]
            return code.convert("zext", code.binary(op, *narrow), "i64")
        # For a negative a, floor(a / b) is ~(~a / b).
        sign = code.binary("ashr", a, i64(63))
        quotient = code.binary("xor", code.binary("udiv", code.binary("xor", a, sign), b), sign)
        return quotient if atom.op == "div" else code.binary("sub", a, code.binary("mul", quotient, b))
