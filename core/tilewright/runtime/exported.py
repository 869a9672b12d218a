"""`tw.load`: runs an export, with neither LLVM nor onnx. A CPU's goes through its C functions."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import platform
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime import abi, format1, manifest
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.containers import with_containers
from tilewright.runtime.frame import first_arena_bytes
from tilewright.runtime.model import Executable, Model, Outputs
from tilewright.runtime.options import Options
from tilewright.runtime.plan import Plan
from tilewright.runtime.plan_json import plan_from_json
from tilewright.runtime.randomness import checked_seed
from tilewright.runtime.sizes import Sizes
from tilewright.runtime.weights import Weights
from tilewright.target import host
from tilewright.target.extensions import family

_libraries: weakref.WeakValueDictionary[str, _Library] = weakref.WeakValueDictionary()
"""Those that models are using, by checksum. Models of one library share its threads."""
_permanent: list[_Library] = []
"""Those of release 0.1.0, whose threads never end. They cannot be unloaded, and are kept to be used again."""
_NO_WEIGHTS = 2
_DLCLOSE = ctypes.CDLL(None).dlclose


def load(
    folder: str | os.PathLike[str],
    *,
    device: str | int | None = None,
    threads: int | None = None,
    seed: int | None = None,
) -> Model:
    """The model in a folder that `tw.export` wrote. It holds machine code, so load only what you would run.

    `seed` is as for `tw.compile`. It defaults to the seed that the export was given, if any.
    """
    if not isinstance(folder, str | os.PathLike):
        raise Error(f"load takes the path of an export's folder, got {type(folder).__name__}")
    path = Path(os.fsdecode(folder))
    seed = checked_seed(seed)

    def load_seeded(fields: dict[str, Any]) -> Model:
        model = _load(path, fields, device, threads)
        model.reseed(fields.get("seed") if seed is None else seed)
        return with_containers(model)

    return manifest.consistently(path, load_seeded)


def _load(folder: Path, fields: dict[str, Any], device: str | int | None, threads: int | None) -> Model:
    options = Options.checked(fields["target"], threads, device)
    plan, parts = format1.upgraded(fields["plan"]) if fields["format"] == 1 else (plan_from_json(fields["plan"]), [])
    if "library" in fields:
        _require_architecture(folder, fields["triple"])
        if device is not None:
            raise Error(f"target '{options.target}' runs on this machine's processor; leave out device={device!r}")
        _check_unused_files(folder, fields)
        executable = _LibraryExecutable(folder, fields, plan, options.threads)
        return Model(plan.signature, executable, options.target, options.threads)
    if importlib.util.find_spec(package := fields["loader"].partition(".")[0]) is None:
        raise Error(f"{folder}: it is for target '{options.target}'; install the plugin {package.replace('_', '-')}")
    code = {key: manifest.read_file(folder, fields, name).tobytes() for key, name in fields["code"].items()}
    weights = Weights.of_block(manifest.read_file(folder, fields, fields["weights"]))
    artifact = Artifact(plan, code, weights, options.target, options.threads, fields["loader"])
    if parts:
        return Model(
            plan.signature, format1.load_parts(artifact, parts, options.device), options.target, options.threads
        )
    return artifact.open(options.device)


def _require_architecture(folder: Path, triple: str) -> None:
    wanted = family(triple)
    here = family(platform.machine())
    if ctypes.sizeof(ctypes.c_void_p) == 4:  # A 32-bit system often runs on a 64-bit kernel.
        here = {"aarch64": "arm", "x86_64": "i386"}.get(here, here)
    if wanted != here:
        raise Error(f"{folder}: its code is for {wanted}, and this machine is {here}; export it for this one")


def _check_unused_files(folder: Path, fields: dict[str, Any]) -> None:
    """The files for C programs may be left behind, and the example edited. Any other that is there must be intact."""
    for name in fields["files"]:
        if name not in (fields["library"], fields["weights"]) and not name.endswith(".c") and (folder / name).exists():
            manifest.read_file(folder, fields, name)


class _LibraryExecutable(Executable):
    def __init__(self, folder: Path, fields: dict[str, Any], plan: Plan, threads: int) -> None:
        self._plan = plan
        self._threads = threads
        self._handle = ctypes.c_void_p()
        library = _library(folder, fields)
        run = "run_seeded" if plan.signature.is_random else "run"
        open_, self._run, close, self._message, self._free = (
            library.functions[f"{fields['name']}_{name}"] for name in ("open", run, "close", "message", "free")
        )
        self._message.restype = ctypes.c_char_p
        self._tensor = _tensor_type(abi.tensor_rank(plan.signature))
        for place in manifest.places(folder, fields["weights"]):  # The library refuses any weights but its own.
            if (code := open_(os.fsencode(place), threads, ctypes.byref(self._handle))) != _NO_WEIGHTS:
                break
        if code:
            manifest.read_file(folder, fields, fields["weights"])  # If they are the cause, this says more of it.
            raise Error(f"{folder}: {self._message(code).decode()}")
        weakref.finalize(self, _close, close, self._handle, library).atexit = False

    def _tensors(self, arrays: Sequence[Array | None]) -> Any:
        described = (() if x is None else (x.ctypes.data or 1, x.nbytes, x.ndim, x.shape) for x in arrays)
        return (self._tensor * len(arrays))(*described)

    def run(self, inputs: Sequence[Array], sizes: Sizes, outputs: Outputs) -> None:
        """The library allocates the outputs whose sizes come from data, and they are copied from there."""
        if sizes.notes is None:
            sizes.notes = first_arena_bytes(self._plan, sizes, self._threads)
        if sizes.notes > host.memory_bytes():  # In a container the library would be promised it, and then killed.
            raise Error(host.too_large(sizes.notes, "the model's intermediate tensors"))
        known = list(outputs(sizes))
        results = self._tensors(known)
        counts = (ctypes.c_int64 * len(self._plan.signature.counted))()
        seed_and_run = []
        if self._plan.signature.is_random:
            *inputs, numbers = inputs
            seed_and_run = [*map(ctypes.c_uint64, numbers.tolist())]
        if code := self._run(self._handle, self._tensors(inputs), results, counts, *seed_and_run):
            raise Error(self._message(code).decode(errors="replace"))
        try:
            for count in counts:
                sizes = sizes.counted(count)
            for given, array, result in zip(known, outputs(sizes), results, strict=True):
                if given is None:
                    ctypes.memmove(array.ctypes.data, result.data, array.nbytes)
        finally:
            for given, result in zip(known, results, strict=True):
                if given is None:
                    self._free(ctypes.c_void_p(result.data))


@functools.cache
def _tensor_type(rank: int) -> Any:
    members = {"data": ctypes.c_void_p, "bytes": ctypes.c_int64, "rank": ctypes.c_int64, "shape": ctypes.c_int64 * rank}
    return type("Tensor", (ctypes.Structure,), {"_fields_": list(members.items())})


def _close(close: Callable[..., object], model: ctypes.c_void_p, library: _Library) -> None:
    """`library` is an argument so that it stays loaded until its model is closed."""
    close(model)


class _Library:
    """A shared library that is unloaded with this object."""

    def __init__(self, code: Array) -> None:
        """From a copy, so that a later export to the same folder neither changes this one nor is mistaken for it."""
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(code.data)
            file.flush()
            self.functions = ctypes.CDLL(file.name)
        weakref.finalize(self, _DLCLOSE, ctypes.c_void_p(self.functions._handle)).atexit = False


def _library(folder: Path, fields: dict[str, Any]) -> _Library:
    code = manifest.read_file(folder, fields, fields["library"])
    checksum = manifest.digest(code)
    if (library := _libraries.get(checksum)) is None:
        try:
            library = _libraries[checksum] = _Library(code)
        except OSError as problem:
            advice = "set TMPDIR to a folder for programs"
            raise Error(f"{folder}: its library does not load ({problem}); {advice}") from None
        if b"pthread_join\0" not in code.tobytes():
            _permanent.append(library)
    return library
