"""The system's C compiler: `$CC`, or else `cc`."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import tilewright as tw


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if shutil.which(command[0]) is None:
        raise tw.Error(f"there is no C compiler '{command[0]}'; install one, or set CC")
    return command


def build(source: bytes) -> bytes:
    """A shared library."""
    with tempfile.TemporaryDirectory() as folder:
        code, library = Path(folder, "model.c"), Path(folder, "model.so")
        code.write_bytes(source)
        command = [*compiler(), "-std=c99", "-O2", "-fPIC", "-shared", str(code), "-o", str(library), "-lm"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise tw.Error(f"{command[0]} failed; set CC to another compiler. Its log: {done.stderr[:2000]}")
        return library.read_bytes()
