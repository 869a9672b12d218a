"""Compiles a model that is a file. It is known by its bytes, so a hit imports neither a front end nor the compiler."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tilewright.compiler import cached, fingerprint
from tilewright.compiler.files import ModelFiles
from tilewright.compiler.progress import Progress, reporting
from tilewright.compiler.questions import Answers, AskedRun, Feed
from tilewright.compiler.specialising import Build, Specialising, Variant
from tilewright.dispatch.front_end import ReadOptions
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.model import Model
from tilewright.runtime.options import Options
from tilewright.runtime.plan import Signature, has_shared_names
from tilewright.runtime.sizes import Sizes
from tilewright.runtime.state import require_pairs
from tilewright.runtime.undecided import Undecided

if TYPE_CHECKING:
    from tilewright.graph import Graph
    from tilewright.graph.divide import Divided


def compile_files(files: ModelFiles, options: Options, reading: ReadOptions, progress: Progress | bool | None) -> Model:
    """Return a model that serves every run. The files are closed as soon as no further compile can need them."""
    # A run may use any build, so the state of a variant is fed back, and is not updated in place.
    variants = FileCompiler(files, replace(options, state=()), reading, progress)
    try:
        usual = FileCompiler(files, options, reading, progress).usual()
    except Undecided as need:
        from tilewright.dispatch import plugins

        try:
            files.hold()
        finally:
            files.close()
        require_pairs(need.declared, options.state)
        backend, target = plugins.installed().resolve(options)
        model = Specialising(need.declared, variants.build, str(target), target.threads)
        model.has_clock = backend.interpreter is None
        return model
    except BaseException:
        files.close()
        raise
    if not _may_need_variants(usual.signature):
        files.close()
        return usual
    files.detach()
    weakref.finalize(variants, files.close)
    return Specialising(usual, variants.build, usual.target, usual.threads)


def _may_need_variants(signature: Signature) -> bool:
    provisos = signature.provisos
    is_narrowed = bool(provisos.optional_inputs or provisos.assumed) or has_shared_names(signature.inputs)
    return is_narrowed and not signature.state


@dataclass(frozen=True, eq=False)
class FileCompiler:
    files: ModelFiles
    options: Options
    reading: ReadOptions
    progress: Progress | bool | None

    def afresh(self) -> Artifact | Model:
        """Compile with no cache, for use where no variant can be compiled later."""
        with reporting(self.progress) as report:
            return self._compile(lambda: self._read(self.reading), report, is_for_cache=False)

    def usual(self) -> Model:
        reading = replace(self.reading, has_variants=True)
        with reporting(self.progress) as report:
            return self._through_cache(self._key(reading, ()), lambda: self._read(reading), report)

    def build(self, variant: Variant, feed: Feed) -> Build:
        """Compile a variant, for the answers that this feed gives to the front end's questions."""
        shapes = {info.name: info.shape for info in variant.inputs}
        reading = replace(self.reading, shapes=shapes, has_variants=True, exact_shapes=variant.exact_shapes)
        unasked = cached.from_cache(self._key(reading, ()), self.files.digests, self.options)
        if unasked is not None:
            return Build(unasked, (), {})
        # An input of the wrong shape is refused here, or its error would name the node that first asks about it.
        Sizes.shown_by(Signature(variant.inputs, ()), [feed.arrays[info.name].shape for info in variant.inputs])
        with reporting(self.progress) as report:

            def compile_probe(graph: Graph | Divided, answers: Answers) -> Model:
                return self._through_cache(self._key(reading, answers, is_probe=True), lambda: graph, report)

            run = AskedRun(feed, compile_probe)
            with cached.collecting_afterwards():
                graph = self._read(replace(reading, run=run))
            run.require_answered()
            _require_sizes(graph.signature(), feed)
            model = self._through_cache(self._key(reading, run.answers), lambda: graph, report)
        return Build(model, run.answers, run.questions)

    def _key(self, reading: ReadOptions, answers: Answers, *, is_probe: bool = False) -> str:
        settings = fingerprint.of_settings(self.options, reading.shapes)
        model = (self.files.model.digest, reading.front_end, sorted(reading.settings.items()))
        return fingerprint.combine("file", settings, model, reading.exact_shapes, answers, is_probe)

    def _through_cache(self, key: str, read: Callable[[], Graph | Divided], report: Progress | None) -> Model:
        compile_it = functools.partial(self._compile, read, report, is_for_cache=True)
        return cached.through_cache(key, self.files.digests, self.options, compile_it)

    def _compile(
        self, read: Callable[[], Graph | Divided], report: Progress | None, *, is_for_cache: bool
    ) -> Artifact | Model:
        files = self.files
        with cached.collecting_afterwards():
            try:
                result = cached.compiled(read(), self.options, report, is_for_cache=is_for_cache)
            finally:
                files.require_unchanged()
        return replace(result, sources=files.digests(files.named)) if isinstance(result, Artifact) else result

    def _read(self, reading: ReadOptions) -> Graph | Divided:
        from tilewright.compiler.reading import read_model
        from tilewright.dispatch import plugins

        backend, _ = plugins.installed().resolve(self.options)
        graph = read_model(self.files, reading)
        # An interpreter needs the weights at every run. Otherwise they stay in the file until they are packed.
        if backend.interpreter is not None:
            self.files.hold()
        return graph


def _require_sizes(signature: Signature, feed: Feed) -> None:
    """Refuse a run whose sizes some operator cannot take, before the time goes into compiling for it."""
    sizes = Sizes.shown_by(signature, [feed.arrays[info.name].shape for info in signature.given_inputs])
    if sizes.broken_assumption() is None:
        sizes.checked()
