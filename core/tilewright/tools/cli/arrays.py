"""Reads and writes the .npy and .npz files of the command line."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from tilewright.durable import replacing
from tilewright.errors import Error
from tilewright.ir.tensor import Array
from tilewright.runtime.plan import TensorInfo


def parse(argument: str) -> tuple[str | None, Path]:
    """Split an argument of the form `FILE` or `NAME=FILE` into the name and the path. Either may itself hold a "="."""
    cuts = [position for position, char in enumerate(argument) if char == "="]
    if not cuts or os.path.exists(argument):
        return None, Path(argument)
    cut = next((cut for cut in cuts if os.path.exists(argument[cut + 1 :])), cuts[0])
    return argument[:cut], Path(argument[cut + 1 :])


def read(arguments: Sequence[str]) -> list[tuple[str | None, Array]]:
    """Load the arrays that the arguments name. Each has a name if its argument or its archive gives it one."""
    arrays: list[tuple[str | None, Array]] = []
    for name, path in map(parse, arguments):
        contents = _load(path)
        if name is not None and len(contents) != 1:
            raise Error(f"{path}: it holds {len(contents)} arrays, so pass it without '{name}='")
        arrays += [(key if name is None else name, array) for key, array in contents]
    return arrays


def as_feeds(arrays: Sequence[tuple[str | None, Array]], inputs: Sequence[TensorInfo]) -> dict[str, Array]:
    """Match arrays to a model's inputs. Those with no name go, in order, to the inputs that no named array is for."""
    names = [info.name for info in inputs]
    named = [name for name, _ in arrays if name is not None]
    if twice := [name for name in named if named.count(name) > 1]:
        raise Error(f"input '{twice[0]}' is given twice")
    free = [name for name in names if name not in named]
    if len(arrays) - len(named) > len(free):
        raise Error(f"{len(arrays)} arrays were given, but the model's inputs are only {', '.join(names) or 'none'}")
    return {free.pop(0) if name is None else name: array for name, array in arrays}


def _load(path: Path) -> list[tuple[str | None, Array]]:
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise Error(f"{path}: it is not a .npy or .npz file; write one with numpy.save or numpy.savez")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return [(None, loaded)]
            positional = list(loaded) == [f"arr_{n}" for n in range(len(loaded))]  # From savez with no keywords.
            return [(None if positional else key, loaded[key]) for key in loaded]
    except OSError as problem:
        raise Error(f"{path}: {problem.strerror or problem}") from None
    except (ValueError, EOFError, MemoryError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as problem:
        raise Error(f"{path}: it is damaged, or holds objects and not numbers ({problem})") from None


def check_destination(
    path: Path, suffixes: Sequence[str], model: Path, inputs: Sequence[str], records: str | None
) -> None:
    """Refuse, before any work, an output file that cannot be written or is one of the command's other arguments."""
    sources = [model, *(parse(text)[1] for text in inputs), *([Path(records)] if records else [])]
    if path.suffix not in suffixes:
        raise Error(f"{path}: the output file's name must end in {' or '.join(suffixes)}")
    if not os.path.isdir(path.parent):
        raise Error(f"{path}: the folder {path.parent} does not exist")
    if os.path.exists(path) and any(os.path.exists(source) and path.samefile(source) for source in sources):
        raise Error(f"{path}: it is one of the inputs, and would be lost; choose another name")


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """Save arrays as a .npy or a .npz file. An earlier file at `path` is replaced only once the new one is complete."""
    try:
        with replacing(path) as file:
            if path.suffix == ".npy":
                np.save(file, next(iter(arrays.values())))
            else:  # Not numpy.savez, which mistakes some names for its own arguments.
                with zipfile.ZipFile(file, "w") as archive:
                    for name, array in arrays.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, array)
    except OSError as problem:
        raise Error(f"{path}: cannot write it: {problem.strerror}") from None
