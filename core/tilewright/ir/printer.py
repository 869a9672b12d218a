"""The text of a loop tree, and the pieces that a flat kernel's text shares. It reads like Python, but is for people."""

from collections.abc import Iterable, Iterator, Sequence

from tilewright.ir import expr
from tilewright.ir.algebra import format_guard
from tilewright.ir.index import Index
from tilewright.ir.rewrite import Rewriter, redirect
from tilewright.ir.tensor import Tensor
from tilewright.ir.tree import Block, Digit, LoopKind, LoopTree, StepBlock, Storage, descendants, loops_around

INDENT = "    "


def comma_separated(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def loop_header(name: str, extent: object, kind: LoopKind, mark: str | None = None) -> str:
    return f"for {name} in {mark or ('range' if kind is LoopKind.SERIAL else kind)}({extent}):"


def with_guards(text: str, guards: Sequence[Index]) -> str:
    return f"{text} if {' and '.join(map(format_guard, guards))}" if guards else text


def format_tree(tree: LoopTree) -> str:
    shown = {tensor: Tensor(name, tensor.shape, tensor.dtype) for tensor, name in tree.names.items()}
    lines = [
        f"kernel({comma_separated(shown[t] for t in tree.inputs)}) -> {comma_separated(shown[t] for t in tree.outputs)}"
    ]
    for tensor in tree.results:
        if tensor not in tree.outputs:
            lines.append(INDENT + comma_separated([shown[tensor], *_storage_notes(tree.storage_of(tensor))]))
    renamer = redirect(shown)
    for node in descendants(tree.body):
        indent = INDENT * (len(loops_around(node)) + 1)
        if isinstance(node, Block):
            lines.append(indent + _format_block(node, renamer))
            continue
        mark = node.intrinsic.name if node.intrinsic else "ordered" if node.is_ordered else node.thread
        lines.append(indent + loop_header(node.name, node.extent, node.kind, mark))
        for hint in node.prefetches:
            lines.append(f"{indent}{INDENT}prefetch {tree.names[hint.tensor]} for {hint.ahead.name} + {hint.distance}")
    for guard, variant in tree.variants:
        lines.append(f"variant if {format_guard(guard)}:")
        lines += format_tree(variant).splitlines()[1:]
    return "\n".join(lines)


def _storage_notes(storage: Storage) -> Iterator[str]:
    if storage.scope:
        yield f"in {storage.scope}"
    if storage.region is not None:
        yield f"tile [{comma_separated(axis.span + 1 for axis in storage.region)}]"
    if storage.layout is not None:
        yield f"stored as [{comma_separated(map(_format_digit, storage.layout))}]"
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
        return with_guards(f"break unless {value}" if block.exits else f"{target} = {value}", block.conditions)
    targets = comma_separated(renamer.expr(expr.load(tensor, block.written)) for tensor in block.tensors)
    values = comma_separated(renamer.expr(block.bind_expr(value)) for value in block.values)
    assign = "=" if block.reducer is None else "+=" if block.reducer.name == "sum" else f"{block.reducer.name}="
    return with_guards(f"{targets} {assign} {values}", block.conditions)
