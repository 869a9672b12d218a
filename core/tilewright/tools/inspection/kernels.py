"""What `tilewright inspect` knows of a compiled model and of each kernel, as JSON data."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from tilewright.compiler.report import FusedKernel, Report
from tilewright.compiler.steps import Use
from tilewright.dispatch.registry import Verdict
from tilewright.errors import Error
from tilewright.graph.graph import call_of, is_constant
from tilewright.ir.index import volume
from tilewright.ir.kernel import FlatKernel
from tilewright.ir.printer import format_tree
from tilewright.ir.tensor import Call, Tensor
from tilewright.runtime.plan import input_buffer, output_buffer
from tilewright.tools.inspection import reports


class Inspector:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._names = {x: _result_name(kernel, x) for kernel in report.kernels for x in kernel.group.results}
        model = report.model
        self._sources = {input_buffer(n): info.name for n, info in enumerate(model.whole.inputs)} | dict(model.owners)
        """Where the contents of each buffer come from."""
        for part in model.parts:
            self._names |= {x: self._sources[buffer] for buffer, x in part.inputs.items()}
            for buffer, x in part.outputs.items():
                self._sources.setdefault(buffer, self._name(x))
        self._verdicts = {_identity(call): verdicts for call, verdicts in report.verdicts.items()}
        refused = [call for call, verdicts in report.verdicts.items() if all(v.estimate is None for v in verdicts)]
        self._composites = {labels[0]: call for call in refused if len(labels := reports.labels_of(call)) > 1}
        """The operators that several nodes would have become if a template had accepted, by the first of those."""

    def outputs(self) -> dict[str, str]:
        """Where each output comes from."""
        return {info.name: self._sources[output_buffer(n)] for n, info in enumerate(self._report.model.whole.outputs)}

    def select(self, wanted: Sequence[str]) -> list[FusedKernel]:
        """The kernels with these numbers, or with these texts in their nodes' names. By default, all."""
        kernels = self._report.kernels
        chosen = set[FusedKernel]()
        for text in wanted:
            if text.removeprefix("#").isdecimal():
                found = [kernel for kernel in kernels if str(kernel.number) == text.removeprefix("#")]
            else:
                found = [kernel for kernel in kernels if any(text in node for node in reports.nodes_of(kernel))]
            if not found:
                raise Error(
                    f"no kernel is '{text}'; give a number below {len(kernels)} or a part of a node's name, as "
                    f"listed without --kernel"
                )
            chosen.update(found)
        return [kernel for kernel in kernels if kernel in chosen or not wanted]

    def describe(self, kernel: FusedKernel, parts: Collection[str]) -> dict[str, Any]:
        """Describe one kernel. `parts` names the costly extras to add: why, tree, lowered, code and assembly."""
        group = kernel.group
        launches = kernel.launches
        extras: dict[str, Callable[[], object]] = {
            "why": lambda: self._choices(kernel),
            "tree": lambda: format_tree(kernel.source.tree),
            "lowered": lambda: "\n\n".join(map(str, launches)),
            "code": lambda: "\n".join(map(self._code, launches)),
            "assembly": lambda: "\n".join(map(self._assembly, launches)),
        }
        return {
            "number": kernel.number,
            "nodes": reports.nodes_of(kernel),
            "operators": [call_of(node).op for node in group.nodes],
            "reads": list(dict.fromkeys(self._name(x) for x in group.inputs if not is_constant(x))),
            "dtype": group.result.dtype,
            "shape": group.result.shape,
            "template": reports.templates_of(kernel),
            "config": reports.config_of(kernel),
            "launches": [launch.name for launch in launches],
            "graph": self._graph(kernel),
            **{part: make() for part, make in extras.items() if part in parts},
        }

    def _name(self, tensor: Tensor) -> str:
        """A view has no kernel, and goes by what it is a view of."""
        while tensor not in self._names and not is_constant(tensor):
            tensor = call_of(tensor).inputs[0]
        return self._names.get(tensor, f"constant{list(tensor.shape)}")

    def _graph(self, kernel: FusedKernel) -> list[str]:
        own = {node: f"%{n}" for n, node in enumerate(kernel.group.nodes)}
        lines = []
        for node, name in own.items():
            call = call_of(node)
            arguments = [own.get(x) or self._name(x) for x in call.inputs]
            arguments += [f"{key}={value}" for key, value in call.attrs.items() if value is not None]
            lines.append(f"{name}: {node.dtype}{list(node.shape)} = {call.op}({', '.join(arguments)})")
        return lines

    def _choices(self, kernel: FusedKernel) -> list[dict[str, Any]]:
        """The choices that were made: one for each operator with templates, and for each block left to the rules."""
        uses = kernel.source.uses
        choices = [
            _choice(f"operator {call.op}, which these nodes begin", self._report.verdicts[call], None)
            for node in reports.nodes_of(kernel)
            if (call := self._composites.get(node)) and self._report.verdicts[call]
        ]
        choices += [
            _choice(f"operator {call_of(node).op}", verdicts, uses[0] if node is kernel.group.anchor else None)
            for node in kernel.group.nodes
            if (verdicts := self._verdicts.get(_identity(call_of(node))))
        ]
        return choices + [_choice(f"block '{use.block}'", use.verdicts, use) for use in uses if use.verdicts]

    def _code(self, launch: FlatKernel) -> str:
        assert self._report.backend.codegen is not None
        return self._report.backend.codegen.source(launch, self._report.target)

    def _assembly(self, launch: FlatKernel) -> str:
        assert self._report.backend.codegen is not None
        return self._report.backend.codegen.assembly(launch, self._report.target)


def _result_name(kernel: FusedKernel, result: Tensor) -> str:
    results = kernel.group.results
    return f"#{kernel.number}" if len(results) == 1 else f"#{kernel.number}.{results.index(result)}"


def _identity(call: Call) -> Hashable:
    """What stays the same while a call's layouts are settled."""
    return call.label, call.op, *(volume(x.shape) for x in call.inputs)


def _choice(subject: str, verdicts: Sequence[Verdict], use: Use | None) -> dict[str, Any]:
    candidates = []
    chosen = use and use.owner
    for candidate, estimate, reason in verdicts:
        if candidate is chosen:
            outcome = "chosen"
            reason = "by a tuning record" if use and use.is_tuned else None
        elif reason is not None:
            outcome = "declined"
        elif use and use.is_tuned:
            outcome = "passed over"
            reason = "a tuning record names another"
        else:
            is_tie = any(other.candidate is chosen and other.estimate == estimate for other in verdicts)
            outcome = "passed over"
            reason = "an earlier one costs the same" if is_tie else "another costs less"
        candidates.append({"name": candidate.full_name, "outcome": outcome, "estimate": estimate, "reason": reason})
    return {"subject": subject, "candidates": candidates}
