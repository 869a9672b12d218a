"""Compiles C programs against exports, with any compiler, and runs them natively or under an emulator.

program = CProgram(folder, work, cc=["aarch64-linux-gnu-gcc", "-static"], runner=["qemu-aarch64"])
(y,) = program.run({"x": x}, threads=3).outputs
"""

import io
import json
import math
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilewright as tw

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]

# Every number on either stream is an int64. The program ends with its input.
STREAMS = r"""
#define _DEFAULT_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void get(void* data, int64_t bytes) {
  if (bytes && fread(data, (size_t)bytes, 1, stdin) != 1) exit(0);
}

static int64_t number(void) {
  int64_t value;
  get(&value, 8);
  return value;
}

static void put(const void* data, int64_t bytes) {
  fwrite(&bytes, 8, 1, stdout);
  if (bytes) fwrite(data, (size_t)bytes, 1, stdout);
}
"""

# Each buffer ends at a page that faults.
_DRIVER = r"""
#include "@name.h"

static void get_tensor(@name_tensor* tensor) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE), length = (size_t)number(), slack = (size_t)number();
  size_t room = (length + slack + page - 1) / page * page;
  char* block = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED || mprotect(block + room, page, PROT_NONE)) exit(91);
  block += room - length - slack;
  get(block, (int64_t)length);
  tensor->data = number() ? NULL : block;
  tensor->bytes = number();
  tensor->rank = number();
  get(tensor->shape, sizeof tensor->shape);
}

int main(int argc, char** argv) {
  @name_model* model;
  @name_tensor inputs[@NAME_INPUTS + 1], outputs[@NAME_OUTPUTS + 1];
  int64_t counts[@NAME_COUNTS + 1] = {0}, code;
  int is_ours[@NAME_OUTPUTS + 1];
  if (argc != 3) return 92;
  for (int n = 0; n < @NAME_INPUTS; n++) get_tensor(&inputs[n]);
  for (int n = 0; n < @NAME_OUTPUTS; n++) {
    get_tensor(&outputs[n]);
    is_ours[n] = outputs[n].data != NULL;
  }
  code = @name_open(argv[1], atoi(argv[2]), &model);
  if (code == @NAME_OK) code = @name_run(model, inputs, outputs, counts);
  put(&code, 8);
  put(@name_message((int)code), (int64_t)strlen(@name_message((int)code)));
  put(counts, 8 * @NAME_COUNTS);
  for (int n = 0; n < @NAME_OUTPUTS; n++) {
    put(outputs[n].shape, 8 * outputs[n].rank);
    put(outputs[n].data, code == @NAME_OK ? outputs[n].bytes : 0);
    if (!is_ours[n] && code != @NAME_OK && outputs[n].data) return 93;
    if (!is_ours[n]) @name_free(outputs[n].data);
  }
  @name_close(model);
  return 0;
}
"""


@dataclass(frozen=True)
class Given:
    """An array as the C program hands it over, with whatever is to be misstated."""

    array: np.ndarray
    shape: tuple[int, ...] | None = None
    bytes: int | None = None
    is_null: bool = False
    is_misaligned: bool = False

    def encode(self, most_rank):
        shape, data = self.array.shape if self.shape is None else self.shape, self.array.tobytes()
        before = [len(data), self.is_misaligned]
        after = [self.is_null, len(data) if self.bytes is None else self.bytes, len(shape)]
        after += [*shape, *[0] * most_rank][:most_rank]
        return np.array(before, "<i8").tobytes() + data + np.array(after, "<i8").tobytes()


class Result(NamedTuple):
    code: int
    message: str
    shapes: list[tuple[int, ...]]
    counts: list[int]
    arrays: list[np.ndarray]

    @property
    def outputs(self):
        assert self.code == 0, self.message
        return self.arrays


def fields_of(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())


def check(command, **options):
    """The standard output of a command that must succeed."""
    done = subprocess.run([*map(str, command)], capture_output=True, timeout=600, **options)
    assert done.returncode == 0, f"{command[0]} gave {done.returncode}: {done.stderr.decode(errors='replace')}"
    return done.stdout


def build(source, folders, program, cc=("cc",), shared=False, flags=STRICT):
    """Compile C text against the object files of these exports, or their shared libraries, as the file `program`."""
    (path := Path(f"{program}.c")).write_text(source)
    command = [*cc, *flags, path, "-x", "none"]
    for folder in map(Path, folders):
        name = fields_of(folder)["name"]
        library = [f"-L{folder}", f"-l{name}", "-Xlinker", "-rpath", "-Xlinker", folder]
        command += ["-iquote", folder, *(library if shared else [folder / f"{name}.o"])]
    check([*command, "-pthread", "-o", program])
    return program


class CProgram:
    """Opens an export and runs it once, in a process for each `run`. It is built in the folder `work`."""

    def __init__(self, folder, work, cc=("cc",), runner=(), shared=False):
        fields = fields_of(folder := Path(folder))
        name, self._inputs, self._outputs = fields["name"], fields["plan"]["inputs"], fields["plan"]["outputs"]
        self._rank = max([1, *(len(shape) for _, _, shape in self._inputs + self._outputs)])
        self.weights, self.runner = folder / fields["weights"], runner
        source = STREAMS + _DRIVER.replace("@name", name).replace("@NAME", name.upper())
        self.path = build(source, [folder], Path(work) / f"run-{name}{'-shared' * shared}", cc, shared)

    def run(self, inputs, threads=2, out=None, weights=None, runner=None):
        """`inputs` are arrays or `Given`s, by name or in order. So are `out`; None has the library allocate one."""
        if isinstance(inputs, Mapping):
            inputs = [inputs[name] for name, _, _ in self._inputs]
        out = [Given(np.zeros(0), is_null=True) if x is None else x for x in out or [None] * len(self._outputs)]
        tensors = [x if isinstance(x, Given) else Given(np.asarray(x)) for x in (*inputs, *out)]
        assert len(tensors) == len(self._inputs + self._outputs)
        command = [*(runner or self.runner), self.path, weights or self.weights, threads]
        stream = io.BytesIO(check(command, input=b"".join(tensor.encode(self._rank) for tensor in tensors)))

        def part():
            return stream.read(int.from_bytes(stream.read(8), "little"))

        def numbers():
            return np.frombuffer(part(), "<i8").tolist()

        (code,), message, counts, shapes, arrays = numbers(), part().decode(), numbers(), [], []
        for _, dtype, _ in self._outputs:
            shapes.append(shape := tuple(numbers()))
            data = part()
            if code == 0:
                arrays.append(np.frombuffer(data, tw.DType(dtype).numpy, math.prod(shape)).reshape(shape))
        return Result(code, message, shapes, counts, arrays)
