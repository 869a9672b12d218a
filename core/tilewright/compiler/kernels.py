"""`tw.build`: one compute or schedule as a function on arrays."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tilewright.compiler.cached import opened
from tilewright.compiler.linking import link_program
from tilewright.compiler.pipeline import compile_graph
from tilewright.compiler.program import Program
from tilewright.compiler.scheduling import Forced
from tilewright.compiler.steps import KernelSource
from tilewright.dispatch import plugins
from tilewright.dispatch.knobs import Config
from tilewright.errors import Error
from tilewright.graph.graph import Graph, is_node, make_signature, named, require_inputs
from tilewright.ir.tensor import Tensor, stages
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.model import Kernel, Model
from tilewright.runtime.options import Options
from tilewright.schedule import Schedule


def build(
    inputs: Sequence[Tensor],
    outputs: Tensor | Sequence[Tensor] | Schedule,
    target: str = "cpu",
    *,
    threads: int | None = None,
    template: str | None = None,
    config: Config | None = None,
    device: str | int | None = None,
    precision: str = "float32",
    winograd: bool = True,
    records: str | os.PathLike[str] | None = None,
) -> Kernel:
    """Make a function that takes an array for each of `inputs`.

    Given a `Schedule`, it builds exactly that. Given tensors, the target's templates and rules schedule them;
    `template` forces one of those by name, and `config` sets its knobs. `records` is a log from `tw.tune` to apply.
    """
    options = Options.checked(target, threads, device, precision, winograd, records)
    if config and template is None:
        raise Error("config sets the knobs of one template or rule; name it with template=")
    if not isinstance(outputs, Schedule):
        forced = None if template is None else Forced(template, config or {})
        result = compile_graph(Graph(inputs, outputs), options, forced=forced)
        return Kernel(opened(result, options), returns_tuple=not isinstance(outputs, Tensor))
    if template is not None or records is not None:
        raise Error("a schedule is built as it stands; pass tensors to use template= or records=")
    result = compile_schedule(inputs, outputs, options)
    return Kernel(opened(result, options), returns_tuple=len(outputs.tree.outputs) > 1)


def compile_schedule(inputs: Sequence[Tensor], s: Schedule, options: Options) -> Artifact | Model:
    backend, target = plugins.installed().resolve(options)
    given = named(inputs, "inputs")
    results = named(s.tree.outputs, "outputs")
    require_inputs(given.values(), s.tree.inputs)
    if computed := [tensor for tensor in s.tree.inputs if is_node(tensor)]:
        raise Error(f"the schedule takes {computed[0]} as given, so it cannot be built alone; use a placeholder for it")
    if backend.interpreter is not None:
        return compile_graph(Graph(given, results), options)
    computes = stages(s.tree.outputs)
    signature = make_signature(given, results, [check for stage in computes for check in stage.checks], computes)
    program = Program(signature, list(given.values()))
    label = f"kernel '{s.tree.outputs[-1].name}'"
    program.launch(KernelSource(s.tree, label), s.tree.inputs, s.tree.outputs, label)
    for position, output in enumerate(s.tree.outputs):
        program.claim(output, position)
    return link_program(program, backend, target)
