"""Takes kernels from the cache's entries for other models, so that they need no scheduling, lowering or compiling.

A kernel's key is its identity (`kernel_identity.py`), how its arguments are stored, and the compile's settings. With
its code goes a record of how to launch it. Symbolic sizes appear there by their places in the kernel's identity.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from tilewright.compiler import fingerprint
from tilewright.compiler.kernel_identity import Identifier
from tilewright.compiler.steps import KernelSource
from tilewright.ir.dtype import DType
from tilewright.ir.index import Dim, Site
from tilewright.ir.kernel import Buffer, FlatKernel
from tilewright.lower import Stored
from tilewright.runtime.options import Options
from tilewright.runtime.plan_json import JSONReader, JSONWriter
from tilewright.target import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class CompiledKernel(FlatKernel):
    """All that a launch must know of a kernel whose code exists already. It has no body."""

    taken_dims: Sequence[Dim]
    messages: Sequence[str]

    @property
    def dims(self) -> list[Dim]:
        return list(self.taken_dims)

    @property
    def sites(self) -> list[Site]:
        return [*map(Site, self.messages)]


class KernelKeys:
    """Makes the keys of the kernels of one compile."""

    def __init__(self, options: Options, target: Target) -> None:
        # A tuning log and the pairs of state reach a kernel only through its identity.
        settings = fingerprint.of_settings(replace(options, records=None, state=()), {})
        values = [getattr(target, field.name) for field in fields(target)]
        self._settings = fingerprint.combine(settings, [*map(_by_name, values)])

    def key(self, source: KernelSource, forms: Sequence[Stored]) -> str | None:
        """Return a kernel's key, or None if it cannot be told apart from others."""
        storage = Identifier().identify(forms)
        if source.identity is None or storage is None:
            return None
        return fingerprint.combine("kernel", self._settings, source.identity.digest, storage.digest)


def _by_name(value: object) -> object:
    """A target's intrinsics and micro-kernels are known by their names, and by the sources that define them."""
    return [getattr(item, "name", item) for item in value] if isinstance(value, tuple) else value


def to_record(kernel: FlatKernel, source: KernelSource) -> Any:
    """Return how to launch a kernel that was lowered from `source`, as data that JSON can hold."""
    assert source.identity is not None
    writer = JSONWriter(source.identity.sizes)
    arguments = [[x.name, x.dtype.value, writer.size(x.size), x.position] for x in kernel.arguments]
    scratch = writer.sizes([kernel.workspace_bytes, kernel.worker_bytes])
    dims = writer.dims(kernel.dims)
    # The name of a named size is made from those of other sizes, so it is made again on reading.
    table = [["named", "", row[2]] if row[0] == "named" else row for row in writer.table]
    return [table, arguments, scratch, dims, [site.message for site in kernel.sites]]


def from_record(record: Any, source: KernelSource, name: str) -> CompiledKernel:
    """Return the kernel that `to_record` described, with the symbolic sizes of `source`."""
    assert source.identity is not None
    table, arguments, scratch, dims, messages = record
    reader = JSONReader(table, source.identity.sizes)
    buffers = tuple(
        Buffer(own_name, DType(dtype), reader.size(size), "argument", position=position)
        for own_name, dtype, size, position in arguments
    )
    workspace_bytes, worker_bytes = reader.sizes(scratch)
    return CompiledKernel(
        name, buffers, (), workspace_bytes, worker_bytes, taken_dims=reader.dims(dims), messages=messages
    )
