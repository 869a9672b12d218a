"""Links object code into this process."""

import functools
import os
import weakref
from collections.abc import Iterable

import llvmlite.binding as llvm

from tilewright.target import extensions

# Without this, a child forked while another thread is in LLVM would wait for that thread for ever.
_LOCK = llvm.ffi.lib._lock
_release = functools.partial(_LOCK.__exit__, None, None, None)
os.register_at_fork(before=_LOCK.__enter__, after_in_parent=_release, after_in_child=_release)


class Library:
    """The code stays loaded for as long as this object lives."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", llvm.create_context()), machine)
        # The engine must go before its context, and the collector would free those in a cycle in any order.
        weakref.finalize(self, self._engine.close).atexit = False
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


def host_processor() -> tuple[str, str, tuple[str, ...]]:
    """This machine's triple, processor and extensions, as LLVM names them."""
    triple = llvm.get_process_triple()
    try:
        present = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask every operating system.
        present = {}
    present |= extensions.of_this_arm(triple)
    return triple, llvm.get_host_cpu_name(), tuple(name for name in extensions.known(triple) if present.get(name))
