"""A function of a C interface: it checks sizes before it calls kernels, and returns a code at the first failure."""

import functools
import math

from tilewright.backends.cpu.llvm.builder import FALSE, TRUE, Builder, Module, Value, i32, i64, literal
from tilewright.backends.cpu.llvm.indices import Indices
from tilewright.backends.cpu.llvm.library.support import Messages
from tilewright.ir.expr import Expr
from tilewright.ir.index import Atom, Binary, Index, Named, Product, Size, as_index, definitions, volume
from tilewright.runtime import abi
from tilewright.runtime.plan import TensorInfo

_MOST_BYTES = 2**52
"""Even times the most threads, it fits 64 bits."""
_MOST_EXACT = 2**62
"""Arithmetic whose bound is no more than this has not overflowed."""
_POOL = (
    "@tw_pool = external global i8",
    "@zeros = external global i8",
    "declare void @tw_parallel(ptr, ptr, ptr, i64, i64)",
)


class Checking:
    def __init__(self, module: Module, messages: Messages) -> None:
        self.code, self.messages = Builder(module), messages
        self.indices = Indices(self.code)
        self._named_bounds: dict[Named, Value] = {}

    def fail_if(self, op: str, a: Value, b: Value, problem: str | Value) -> None:
        """`problem` is a code, its name, or a new message."""
        if isinstance(problem, str):
            problem = i32(self.messages.code(problem))
        self.code.branch(self.code.binary(f"icmp {op}", a, b), functools.partial(self.code.leave, problem))

    def pass_on(self, status: Value) -> None:
        self.fail_if("ne", status, i32(0), status)

    def context(self, threads: Value, arena: Value, shared: Value, each: Value) -> Value:
        """The context of a run, whose threads have `each` bytes of the arena after its first `shared`."""
        code = self.code
        code.module.declarations |= dict.fromkeys(_POOL)
        pool, parallel, zeros = (Value("ptr", f"@{name}") for name in ("tw_pool", "tw_parallel", "zeros"))
        workers, middle = code.offset(arena, "i8", shared), code.offset(zeros, "i8", i64(abi.ZEROS_REACH))
        return code.pack([i64(0), threads, pool, parallel, workers, each, middle])

    def require(self, condition: Expr, problem: str) -> None:
        self.fail_if("eq", self._holds(condition), FALSE, problem)

    def size(self, size: Size) -> Value:
        return self.indices.value(as_index(size))

    def bytes(self, info: TensorInfo, problem: str) -> Value:
        return self.bounded(volume(info.shape) * info.dtype.bytes, problem)

    def bounded(self, size: Size, problem: str) -> Value:
        """A number of bytes. It is first bounded in floats, where it cannot overflow."""
        is_huge = self.code.binary("fcmp ugt", self._bound(as_index(size)), literal("double", _MOST_BYTES))
        self.fail_if("eq", is_huge, TRUE, problem)
        return self.size(size)

    def _bound(self, index: Index) -> Value:
        """No less than the magnitude of the index."""
        total = literal("double", abs(index.const))
        for atom, coef in index.terms:
            term = self.code.binary("fmul", self._atom_bound(atom), literal("double", abs(coef)))
            total = self.code.binary("fadd", total, term)
        return total

    def _atom_bound(self, atom: Atom) -> Value:
        if isinstance(atom, Product):
            return self.code.fold("fmul", map(self._atom_bound, atom.factors))
        if isinstance(atom, Binary):
            return self._magnitude(atom, self.code.binary("fadd", self._bound(atom.a), self._bound(atom.b)))
        if isinstance(atom, Named):
            for size in definitions([atom], self._named_bounds):
                self._named_bounds[size] = self._magnitude(size, self._bound(size.definition))
            return self._named_bounds[atom]
        return self.code.convert("uitofp", self.code.known[atom], "double")

    def _magnitude(self, atom: Atom, operands: Value) -> Value:
        """The atom's own magnitude, so that bounds do not compound; or infinity if it may have overflowed."""
        code = self.code
        exact = code.intrinsic("fabs", code.convert("sitofp", self.size(atom.index), "double"))
        fits = code.binary("fcmp ole", operands, literal("double", _MOST_EXACT))
        return code.select(fits, exact, literal("double", math.inf))

    def _holds(self, node: Expr) -> Value:
        if node.op == "below_zero":
            return self.indices.is_negative(node.args[0])
        if node.op == "const":
            return TRUE if node.args[0] else FALSE
        parts = [*map(self._holds, node.args)]
        return self.code.binary("xor", parts[0], TRUE) if node.op == "not" else self.code.fold(node.op, parts)
