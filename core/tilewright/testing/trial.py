"""One workload on one target: builds it, runs it at a few sizes, and compares each result with `reference`."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright import ops
from tilewright.compiler.kernels import build
from tilewright.compiler.pipeline import compile_graph, compile_with_report
from tilewright.compiler.scheduling import Forced
from tilewright.compiler.steering import Steering
from tilewright.dispatch import plugins
from tilewright.dispatch.knobs import Config, Knobs
from tilewright.dispatch.template import Rule, Template
from tilewright.errors import Error
from tilewright.graph.graph import Graph, call_of, stages_of
from tilewright.ir import expr
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size
from tilewright.ir.tensor import Array, Tensor, placeholder
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options
from tilewright.runtime.sizes import Sizes
from tilewright.testing.draw import Draw
from tilewright.testing.guards import Guarded, Relinking
from tilewright.tools.inspection.accuracy import INT8_TOLERANCE, root_mean_square
from tilewright.tools.inspection.reports import config_text

_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-7}
"""The relative tolerance, by the number of bytes in a workload's narrowest float."""
_MOST_LINES = 12


class Trial:
    """One workload, with its inputs and the configs that it was last built with."""

    def __init__(
        self, draw: Draw, results: Sequence[Tensor], options: Options, announce: Callable[[str], object]
    ) -> None:
        """`announce` is given the trial's description before each step that may crash or hang."""
        self.graph = Graph(draw.inputs, {f"y{n}": result for n, result in enumerate(results)})
        self._draw = draw
        self._options = options
        self._announce = announce
        self._configs: list[str] = []
        self._arrays = draw.arrays

    def __str__(self) -> str:
        lines = str(self.graph).split("\n")
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES - 1 : -1] = [f"    and {len(lines) - _MOST_LINES} more"]
        shapes = ", ".join(f"{x.name}{list(a.shape)}" for x, a in zip(self._draw.inputs, self._arrays, strict=True))
        configs = [f"config: {text}" for text in dict.fromkeys(self._configs)]
        return "\n".join([*lines, f"shapes: {shapes}", *configs[:_MOST_LINES]])

    def build(self, forced: str | None, is_random: bool) -> None:
        """Compile the workload, forcing the template or rule of this full name, with default or random knobs."""

        def configure(owner: Template | Rule, knobs: Knobs) -> Config:
            config = {
                name: self._draw.pick(*knob.values) if is_random else knob.default for name, knob in knobs.items()
            }
            self._configs.append(f"{owner.full_name} {config_text(config)}".strip())
            self._announce(str(self))
            return config

        self._configs.clear()
        backend, target = plugins.installed().resolve(self._options)
        self._built: Guarded | Model
        if backend.codegen is None:
            model = compile_graph(self.graph, self._options)
            assert isinstance(model, Model)
            self._built = model
        else:
            backend = replace(backend, codegen=(codegen := Relinking(backend.codegen)))
            report = compile_with_report(
                self.graph, backend, target, Steering(forced=Forced(forced, configure=configure))
            )
            self._built = Guarded(report.artifact, codegen, self._options.device)

    def verify(self) -> None:
        """Run the build at a few sizes, and raise a `tw.Error` that says what is wrong, if anything is."""
        reference = build(self._draw.inputs, [*self.graph.outputs.values()], "reference")
        for sizes in self._sizes():
            self._arrays = self._draw.arrays if sizes == self._draw.sizes else self._draw.arrays_at(sizes)
            try:
                wants = reference(*self._arrays)
            except Error:
                if sizes == self._draw.sizes:
                    raise
                continue  # The data does not suit these sizes, as an index that is now out of range.
            self._announce(str(self))
            with _failing_on_oclgrind_reports() if self._options.device == "oclgrind" else contextlib.nullcontext():
                for outputs in self._runs():
                    for name, got, want in zip(self.graph.outputs, outputs, wants, strict=True):
                        _compare(name, got, want, self._tolerance())

    def unsupported_dtype(self) -> str | None:
        """Why the target cannot even copy some dtype of the workload, provided that it can copy another."""
        values = (value for node in self.graph.nodes for stage in stages_of(node) for value in stage.values)
        dtypes = sorted({part.dtype for part in expr.walk(list(values))})
        refusals = [f"{dtype} is not supported: {why}" for dtype in dtypes if (why := _refusal(dtype, self._options))]
        works = (_refusal(dtype, self._options) is None for dtype in (DType.FLOAT32, DType.INT32, DType.INT8))
        return refusals[0] if refusals and any(works) else None

    def _runs(self) -> Iterator[Sequence[Array]]:
        if isinstance(self._built, Model):
            yield [*self._built.run(dict(zip(self.graph.inputs, self._arrays, strict=True))).values()]
        else:
            yield from self._built.runs(self._arrays, self._options.is_stand_in)

    def _sizes(self) -> list[Mapping[Size, int]]:
        """The sizes to run at: those that were drawn and, where the operators allow, larger ones, ones and a zero."""
        drawn = self._draw.sizes
        signature = self.graph.signature()
        found: list[Mapping[Size, int]] = [drawn]
        larger = {size: value + 1 + n % 3 for n, (size, value) in enumerate(drawn.items())}
        for wanted in (larger, dict.fromkeys(drawn, 1), dict.fromkeys(list(drawn)[:1], 0)):
            sizes = drawn
            for size, value in wanted.items():
                with contextlib.suppress(Error):
                    Sizes.of_inputs(signature, *self._draw.shapes_at(sizes | {size: value}))
                    sizes = sizes | {size: value}
            found += [sizes] * (sizes not in found)
        return found

    def _tolerance(self) -> float:
        if self._options.precision == "float16":
            return 2 * _TOLERANCES[2]
        if self._options.precision == "int8":
            return INT8_TOLERANCE
        tensors = (x for node in self.graph.nodes for x in (node, *call_of(node).inputs))
        return _TOLERANCES[min((x.dtype.bytes for x in tensors if x.dtype.is_float), default=8)]


def _refusal(dtype: DType, options: Options) -> str | None:
    """The error from compiling a plain copy of this dtype, or None if that works."""
    x = placeholder((3,), dtype)
    try:
        compile_graph(Graph([x], ops.flip(x)), options)
    except Error as problem:
        return str(problem)
    return None


def _compare(name: str, got: Array, want: Array, tolerance: float) -> None:
    if got.shape != want.shape:
        raise Error(f"'{name}' has the shape {list(got.shape)}, and should have {list(want.shape)}")
    if want.dtype.kind in "iub":
        got, want = (x.view(np.uint8) if x.dtype == bool else x for x in (got, want))
        wrong = got != want
    else:
        with np.errstate(all="ignore"):
            got, want = got.astype(float), want.astype(float)
            # A sum's rounding goes by the size of its terms. Many results show that size, and a few may not.
            informative = want[np.isfinite(want) & (want != 0)]
            scale = max(root_mean_square(informative), float(informative.size < 32))
            wrong = ~np.isclose(got, want, tolerance, tolerance * scale, equal_nan=True)
    if wrong.any():
        at = tuple(np.argwhere(np.atleast_1d(wrong))[0].tolist())[: want.ndim]
        raise Error(
            f"{name}{list(at)} is {got[at]:.9g} and should be {want[at]:.9g}; "
            f"{wrong.sum()} of its {wrong.size} elements are wrong"
        )


@contextlib.contextmanager
def _failing_on_oclgrind_reports() -> Iterator[None]:
    """Raise an error if Oclgrind reports a race, a stray access or a divergent barrier. It only prints those."""
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            log.seek(0)
            if report := log.read(2000).decode(errors="replace").strip():
                raise Error(f"the device reports: {report}")
