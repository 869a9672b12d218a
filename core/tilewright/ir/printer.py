"""Text for indices, expressions, loop trees and flat kernels. It reads like Python, but is only for people."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tilewright.ir import expr
from tilewright.ir.expr import Expr
from tilewright.ir.index import Atom, Binary, Checked, Dim, Index, Product, Var, linear
from tilewright.ir.kernel import Allocate, Barrier, Body, FlatKernel, For, If, Prefetch
from tilewright.ir.rewrite import Rewriter, redirect
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Digit, LoopKind, LoopTree, StepBlock, Storage, descendants, loops_around

_INDENT = "    "
_INFIX = {
    "lt": ("<", 1), "le": ("<=", 1), "eq": ("==", 1), "or": ("|", 2), "xor": ("^", 3), "and": ("&", 4),
    "shl": ("<<", 5), "shr": (">>", 5), "add": ("+", 6), "sub": ("-", 6), "mul": ("*", 7), "div": ("/", 7),
}  # fmt: skip
_TIGHTEST = 8


def format_index(index: Index) -> str:
    alone = index.atom is not None
    terms = sorted((coef < 0, -abs(coef), _format_atom(atom, alone)) for atom, coef in index.terms)
    parts = [(negative, name if scale == -1 else f"{name}*{-scale}") for negative, scale, name in terms]
    if index.const or not parts:
        parts.append((index.const < 0, str(abs(index.const))))
    return format_sum(parts)


def format_sum(parts: Iterable[tuple[bool, str]]) -> str:
    """Of terms, each with whether it is subtracted."""
    text = "".join(f" {'-' if negative else '+'} {part}" for negative, part in parts)
    return text[3:] if text[1] == "+" else f"-{text[3:]}"


def _format_atom(atom: Atom, alone: bool = False) -> str:
    if isinstance(atom, Var | Dim):
        return atom.name
    if isinstance(atom, Product):
        return "*".join(sorted(map(_format_atom, atom.factors)))
    if isinstance(atom, Checked):
        return f"checked({atom.value}, {atom.extent})"
    assert isinstance(atom, Binary)
    if atom.op in ("min", "max"):
        return f"{atom.op}({atom.a}, {atom.b})"
    text = f"{_operand(atom.a)} {'//' if atom.op == 'div' else '%'} {_operand(atom.b)}"
    return text if alone else f"({text})"


def _operand(index: Index) -> str:
    return str(index) if not index.terms or isinstance(index.atom, Var | Dim) else f"({index})"


def _format_guard(index: Index) -> str:
    """`index < 0`, with the negative terms moved across."""
    left = linear(term for term in index.terms if term[1] > 0)
    right = left - index
    return f"{left} < {right}" if left.terms else f"{right - right.const} >= {1 - right.const}"


def format_expr(node: Expr, context: int = 0) -> str:
    op, args = node.op, node.args
    if op in _INFIX:
        symbol, binding = _INFIX[op]
        text = f"{format_expr(args[0], binding)} {symbol} {format_expr(args[1], binding + 1)}"
    elif op == "below_zero":
        text, binding = _format_guard(args[0]), 1
    elif op == "index":
        return _operand(args[0]) if context else str(args[0])
    elif op == "const":
        return str(np.array(args[0], node.dtype.numpy))
    elif op == "load":
        return f"{args[0].name}[{_join(args[1:]) or '()'}]"
    elif op in ("neg", "not"):
        return f"{'-' if op == 'neg' else '~'}{format_expr(args[0], _TIGHTEST)}"
    else:
        return f"{ {'cast': node.dtype, 'select': 'where'}.get(op, op) }({_join(args)})"
    return f"({text})" if binding < context else text


def _join(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _header(name: str, extent: object, kind: LoopKind, mark: str | None = None) -> str:
    return f"for {name} in {mark or ('range' if kind is LoopKind.SERIAL else kind)}({extent}):"


def _guarded(text: str, guards: Sequence[Index]) -> str:
    return f"{text} if {' and '.join(map(_format_guard, guards))}" if guards else text


def format_tree(tree: LoopTree) -> str:
    shown = {tensor: Tensor(name, tensor.shape, tensor.dtype) for tensor, name in tree.names.items()}
    lines = [f"kernel({_join(shown[t] for t in tree.inputs)}) -> {_join(shown[t] for t in tree.outputs)}"]
    for tensor in tree.results:
        if tensor not in tree.outputs:
            lines.append(_INDENT + _join([shown[tensor], *_storage_notes(tree.storage_of(tensor))]))
    renamer = redirect(shown)
    for node in descendants(tree.body):
        indent = _INDENT * (len(loops_around(node)) + 1)
        if isinstance(node, Block):
            lines.append(indent + _format_block(node, renamer))
            continue
        mark = node.intrinsic.name if node.intrinsic else "ordered" if node.is_ordered else node.thread
        lines.append(indent + _header(node.name, node.extent, node.kind, mark))
        for hint in node.prefetches:
            lines.append(f"{indent}{_INDENT}prefetch {tree.names[hint.tensor]} for {hint.ahead.name} + {hint.distance}")
    return "\n".join(lines)


def _storage_notes(storage: Storage) -> Iterator[str]:
    if storage.scope:
        yield f"in {storage.scope}"
    if storage.region is not None:
        yield f"tile [{_join(axis.span + 1 for axis in storage.region)}]"
    if storage.layout is not None:
        yield f"stored as [{_join(map(_format_digit, storage.layout))}]"
    if storage.gap:
        yield f"gap {storage.gap}"
    if storage.is_double:
        yield "double"


def _format_digit(digit: Digit) -> str:
    divided = f"i{digit.axis}" if digit.divisor == 1 else f"i{digit.axis} // {digit.divisor}"
    return divided if digit.extent is None else f"{divided} % {digit.extent}"


def _format_block(block: Block, renamer: Rewriter) -> str:
    if isinstance(block, StepBlock):
        target, value = (renamer.expr(block.bind_expr(part)) for part in block.values)
        return _guarded(f"break unless {value}" if block.exits else f"{target} = {value}", block.conditions)
    targets = _join(renamer.expr(expr.load(tensor, block.written)) for tensor in block.tensors)
    values = _join(renamer.expr(block.bind_expr(value)) for value in block.values)
    assign = "=" if block.reducer is None else "+=" if block.reducer.name == "sum" else f"{block.reducer.name}="
    return _guarded(f"{targets} {assign} {values}", block.conditions)


def format_kernel(kernel: FlatKernel) -> str:
    arguments = _join(f"{buffer.name}: {buffer.dtype}[{buffer.size}]" for buffer in kernel.arguments)
    axes = [f"{_INDENT}{axis} < {var.extent}" for axis, var in (kernel.grid.axes if kernel.grid else {}).items()]
    return "\n".join([f"kernel {kernel.name}({arguments})", *axes, *_kernel_lines(kernel.body, _INDENT)])


def _kernel_lines(body: Body, indent: str) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, For):
            yield indent + _header(statement.var.name, statement.extent, statement.kind)
            yield from _kernel_lines(statement.body, indent + _INDENT)
        elif isinstance(statement, If):
            yield f"{indent}if {_format_guard(statement.guard)}:"
            yield from _kernel_lines(statement.body, indent + _INDENT)
            if statement.otherwise:
                yield f"{indent}else:"
                yield from _kernel_lines(statement.otherwise, indent + _INDENT)
        elif isinstance(statement, Allocate):
            yield from (f"{indent}{b.name}: {b.dtype}[{b.size}] in {b.scope}" for b in statement.buffers)
            yield from _kernel_lines(statement.body, indent)
        elif isinstance(statement, Prefetch):
            yield f"{indent}prefetch {statement.buffer.name}[{statement.offset}]"
        elif isinstance(statement, Barrier):
            yield f"{indent}barrier"
        else:
            values = _join(statement.values)
            assigned = f"+= {statement.intrinsic.name}({values})" if statement.intrinsic else f"= {values}"
            text = f"break unless {values}" if statement.exits else f"{_join(statement.targets)} {assigned}"
            yield indent + _guarded(text, statement.guards)
