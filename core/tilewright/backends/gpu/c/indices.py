"""C for indices. Divisions and the moving part of an offset get names, so that each is written once."""

from collections.abc import Callable

from tilewright.backends.gpu.c.text import CValue, Text
from tilewright.ir.algebra import format_sum
from tilewright.ir.dtype import DType
from tilewright.ir.index import Atom, Binary, Checked, Index, ProductAtom, is_checked
from tilewright.ir.kernel import no_checks

CheckPrinter = Callable[[Checked], str]


class IndexPrinter:
    """Writes indices as C. The caller must name each variable and size in `text.known`, with the atom as the key."""

    def __init__(self, text: Text, dtype: DType) -> None:
        self.text = text
        self.dtype = dtype
        self.type = text.dialect.type(dtype)
        self._unsigned = text.dialect.type(DType.UINT32 if dtype is DType.INT32 else DType.UINT64)

    def value(self, index: Index, check: CheckPrinter = no_checks) -> str:
        """The text of an index, as a sum with no brackets around it."""
        if not index.terms:
            return str(index.const)
        moving = index - index.const
        if (found := self.text.known.get(moving)) is not None:
            total = found.parts[0]
        else:
            total = format_sum([(coef < 0, self._term(atom, abs(coef), check)) for atom, coef in index.terms])
            total = self._remembered(moving, total) if len(index.terms) > 1 else total
        return format_sum([(False, total), (index.const < 0, str(abs(index.const)))]) if index.const else total

    def simple(self, index: Index, check: CheckPrinter = no_checks) -> str:
        """The text of an index as a name or a literal, which is cheap to repeat."""
        return self.text.let(self.type, self.value(index, check), "i")

    def is_negative(self, index: Index, check: CheckPrinter = no_checks) -> str:
        """The text of the test of a guard."""
        if all(coef < 0 for _, coef in index.terms):
            return f"{self.value(index.const - index, check)} > {index.const}"
        return f"{self.value(index - index.const, check)} < {-index.const}"

    def _remembered(self, key: Atom | Index, text: str) -> str:
        name = self.text.let(self.type, text, "i")
        if not is_checked(key):
            self.text.known[key] = CValue(self.dtype, (name,))
        return name

    def _term(self, atom: Atom, scale: int, check: CheckPrinter) -> str:
        name = self._atom(atom, check)
        return name if scale == 1 else f"{name} * {scale}"

    def _atom(self, atom: Atom, check: CheckPrinter) -> str:
        if (found := self.text.known.get(atom)) is not None:
            return found.parts[0]
        if isinstance(atom, Checked):
            return check(atom)
        if isinstance(atom, ProductAtom):
            return self._remembered(atom, " * ".join([self._atom(factor, check) for factor in atom.factors]))
        assert isinstance(atom, Binary), f"'{atom.index}' is not defined here"
        a = self.simple(atom.a, check)
        b = self.simple(atom.b, check)
        if atom.op in ("min", "max"):
            return self._remembered(atom, f"{a} {'<' if atom.op == 'min' else '>'} {b} ? {a} : {b}")
        b = f"({b} < 1 ? 1 : {b})" if atom.b.lo < 1 else b
        if atom.a.lo >= 0:
            return self._remembered(atom, f"({self._unsigned}){a} {'/' if atom.op == 'div' else '%'} {b}")
        quotient = f"({a} < 0 ? ~(~{a} / {b}) : {a} / {b})"
        return self._remembered(atom, quotient if atom.op == "div" else f"{a} - {quotient} * {b}")
