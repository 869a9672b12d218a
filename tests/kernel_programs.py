"""Checks a kernel library from C programs, with any compiler, natively or under an emulator.

class TestMine(Suite):
    machine = Machine("arm_cpu:cortex-a53", ("aarch64-linux-gnu-gcc", "-static"), ("qemu-aarch64",))
"""

import functools
import io
import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import tilewright as tw
from c_programs import STREAMS, STRICT, check
from support import assert_close, pick, random_array

OPS = ["conv2d", "depthwise_conv2d", "deconv2d", "depthwise_deconv2d"]
SPEC = {
    "variant": [
        {"op": OPS, "window": 3, "pads": 1, "bias": True, "activation": "relu"},
        {"op": OPS[2:], "window": 2, "strides": 2},
        {"op": OPS[::2], "window": (3, 2), "strides": (2, 3), "dilations": (2, 1), "pads": (0, 2, 3, 1)}
        | {"activation": "sigmoid", "tiles": {"rows": 3, "vectors": 1}},
        {"op": OPS[1::2], "window": (2, 3), "strides": (3, 2), "dilations": (1, 2), "pads": (2, 0, 1, 3)}
        | {"multiplier": 3, "bias": True, "activation": "relu6", "dtype": "float16", "tiles": {"strip": 2}},
        {"op": "conv2d", "window": 1, "bias": True, "dtype": "float16"},
        {"op": "depthwise_conv2d", "window": 1, "bias": True, "compute_dtype": "float64"},
        {"op": "conv2d", "window": 2, "compute_dtype": "float16", "tiles": {"rows": 2, "vectors": 1}},
    ]
}
SHAPES = [(1, 1, 1, 1, 1), (2, 3, 7, 5, 2), (1, 19, 4, 13, 37), (3, 2, 11, 67, 5), (1, 5, 23, 2, 71)]

# It answers requests until its input ends. Each buffer touches a page that faults.
_DRIVER = r"""
#include "lib.h"

static char* fenced(int64_t bytes, int at_start) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE), room = ((size_t)bytes / page + 1) * page;
  char* block = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED || mprotect(block + page, room, PROT_READ | PROT_WRITE)) exit(91);
  memset(block + page, 0xFF, room);
  return block + page + (at_start ? 0 : room - (size_t)bytes);
}

int main(void) {
  for (;;) {
    char name[256] = {0}, *tensors[3], *output, *workspace = NULL;
    int64_t shape[4] = {0}, needed = 0, output_bytes, code;
    lib_sizes sizes;
    const lib_kernel* kernel;
    int threads = (int)number(), at_start = (int)number(), has_workspace = (int)number();
    get(name, number());
    get(&sizes, sizeof sizes);
    for (int n = 0; n < 3; n++) {
      int64_t bytes = number();
      get(tensors[n] = bytes ? fenced(bytes, at_start) : NULL, bytes);
    }
    output = fenced(output_bytes = number(), at_start);
    kernel = lib_find(name);
    lib_output_shape(kernel, &sizes, shape);
    if (has_workspace && lib_workspace(kernel, &sizes, threads, &needed) == LIB_OK) {
      workspace = fenced(needed += 5, at_start) + 5 * at_start; /* misaligned either way */
      needed -= 5;
    }
    code = lib_run(kernel, &sizes, tensors[0], tensors[1], tensors[2], output, workspace, needed, threads);
    put(lib_message((int)code), (int64_t)strlen(lib_message((int)code)));
    put(shape, sizeof shape);
    put(output, output_bytes);
  }
}
"""

_PRELUDE = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib.h"

#define EXPECT(test) ((test) ? (void)0 : (fprintf(stderr, "failed: %s\n", #test), exit(1)))
#define CONV "conv2d_float32_k3x3_s1x1_d1x1_t1l1b1r1_bias_relu"
"""


class Machine(NamedTuple):
    target: str
    cc: tuple[str, ...] = ("cc",)
    runner: tuple[str, ...] = ()


class Request(NamedTuple):
    name: str
    sizes: tuple[int, ...]
    tensors: tuple = ()
    output_bytes: int = 0
    threads: int = 1
    at_start: bool = False
    has_workspace: bool = True

    def encode(self):
        def numbers(*values):
            return np.array(values, "<i8").tobytes()

        parts = [numbers(self.threads, self.at_start, self.has_workspace, len(self.name)), self.name.encode()]
        parts.append(numbers(*self.sizes))
        for data in [*(tensor.tobytes() for tensor in self.tensors), b"", b"", b""][:3]:
            parts += [numbers(len(data)), data]
        return b"".join([*parts, numbers(self.output_bytes)])


class Library:
    """A spec, built as `lib` in a new folder."""

    def __init__(self, spec, work, machine):
        self.work, self.machine, self.folder = Path(work), machine, Path(work) / "lib"
        tw.export_kernels(spec, self.folder, machine.target, name="lib", threads=2)
        self.kernels = json.loads((self.folder / "manifest.json").read_text())["kernels"]

    def program(self, name, source, *others):
        (path := self.work / f"{name}.c").write_text(source)
        flags = [*STRICT, "-iquote", self.folder, "-L", self.folder]
        check([*self.machine.cc, *flags, path, "-llib", *others, "-pthread", "-o", self.work / name])
        return self.work / name

    def run_c(self, source, *others):
        return check([*self.machine.runner, self.program("test", _PRELUDE + source, *others)]).decode()

    @functools.cached_property
    def driver(self):
        return self.program("driver", STREAMS + _DRIVER)

    def ask(self, requests, runner=None):
        """The message, the output's shape and its bytes, for each request."""
        command = [*(runner or self.machine.runner), self.driver]
        stream = io.BytesIO(check(command, input=b"".join(request.encode() for request in requests)))

        def part():
            return stream.read(int.from_bytes(stream.read(8), "little"))

        return [(part().decode(), tuple(np.frombuffer(part(), "<i8").tolist()), part()) for _ in requests]

    def assert_right(self, rng, shapes, names=None):
        """Each kernel gives the oracle's values at each shape; or refuses, where the oracle has no output."""
        requests, wanted = [], []
        for name, (batch, channels, height, width, filters) in itertools.product(names or self.kernels, shapes):
            k = self.kernels[name]
            leading = (filters, channels) if k["op"] == "conv2d" else (channels, filters)
            if "depthwise" in k["op"]:
                leading, filters = (channels, k["multiplier"]), channels * k["multiplier"]
            sizes = batch, channels, height, width, filters
            operands = [sizes[:4], (*leading, *k["window"]), *[(filters,)] * k["bias"]]
            tensors = [random_array(rng, shape, k["dtype"]) for shape in operands]
            wanted.append(want := oracle(k, *tensors))
            ways = pick(rng, 1, 2, 3), pick(rng, False, True), pick(rng, False, True, True)
            requests.append(Request(name, sizes, tensors, want.nbytes, *ways))
        for request, want, (message, shape, data) in zip(requests, wanted, self.ask(requests), strict=True):
            k, case = self.kernels[request.name], f"{request._replace(tensors=())}: {message}"
            if want.size:
                assert (message, shape) == ("no error", want.shape), case
                tolerance = max(_TOLERANCES[k["dtype"]], _TOLERANCES[k["compute_dtype"]])
                assert_close(np.frombuffer(data, want.dtype).reshape(shape), want, tolerance, case)
            else:
                assert message.startswith("the output would be empty"), case


_TOLERANCES = {"float64": 1e-12, "float32": 1e-4, "float16": 1.1e-3, "bfloat16": 8e-3}
_ACTIVATIONS = {
    "none": lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "relu6": lambda y: np.clip(y, 0, 6),
    "sigmoid": lambda y: 0.5 + 0.5 * np.tanh(y / 2),
}


def oracle(k, *tensors):
    """A tap at a time, in float64: a convolution gathers from the padded input, and a deconvolution scatters."""
    stored, exact = (tw.DType(k[key]).numpy for key in ("dtype", "compute_dtype"))
    x, w, *bias = (tensor.astype(exact).astype(float) for tensor in tensors)
    (top, left, bottom, right), strides = k["pads"], np.array(k["strides"])
    reach = (np.array(k["window"]) - 1) * k["dilations"] + 1

    def mix(data, tap):
        if "depthwise" in k["op"]:
            return np.einsum("nchw,cm->ncmhw", data, w[:, :, *tap]).reshape(len(x), -1, *data.shape[2:])
        return np.einsum("nchw,oc->nohw" if k["op"] == "conv2d" else "nchw,co->nohw", data, w[:, :, *tap])

    def cells(tap, counts):
        starts = np.multiply(tap, k["dilations"])
        return ..., *map(slice, starts, starts + (counts - 1) * strides + 1, strides)

    if "deconv" in k["op"]:
        counts = np.array(x.shape[2:])
        y = np.zeros([*mix(x, (0, 0)).shape[:2], *(counts - 1) * strides + reach])
        for tap in np.ndindex(*k["window"]):
            y[cells(tap, counts)] += mix(x, tap)
        y = y[..., top : max(y.shape[2] - bottom, 0), left : max(y.shape[3] - right, 0)]
    else:
        x = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
        if (counts := (x.shape[2:] - reach) // strides + 1).min() < 1:
            return np.zeros(0, stored)
        y = sum(mix(x[cells(tap, counts)], tap) for tap in np.ndindex(*k["window"]))
    return _ACTIVATIONS[k["activation"]](y + sum(b[:, None, None] for b in bias)).astype(exact).astype(stored)


def random_variant(rng, op):
    def sides(count, *options):
        return tuple(pick(rng, *options) for _ in range(count))

    variant = {"op": op, "window": sides(2, 1, 2, 3, 3, 4, 5), "strides": sides(2, 1, 1, 2, 2, 3)}
    variant |= {"dilations": sides(2, 1, 1, 2, 3), "pads": sides(4, 0, 0, 1, 2, 4), "bias": pick(rng, False, True)}
    variant |= {"activation": pick(rng, *_ACTIVATIONS), "dtype": pick(rng, "float32", "float32", *_TOLERANCES)}
    variant["compute_dtype"] = pick(rng, *[variant["dtype"]] * 8, *_TOLERANCES)
    if "depthwise" in op:
        return variant | {"multiplier": pick(rng, 1, 1, 2, 3), "tiles": pick(rng, {}, {"strip": pick(rng, 1, 2, 4, 7)})}
    return variant | {"tiles": pick(rng, {}, {"rows": pick(rng, 1, 3, 5), "vectors": pick(rng, 1, 2, 3)})}


class Suite:
    machine: Machine

    @pytest.fixture(scope="class")
    @classmethod
    def library(cls, tmp_path_factory):
        return Library(SPEC, tmp_path_factory.mktemp("kernels"), cls.machine)

    @pytest.mark.parametrize("op", OPS)
    def test_one_build_serves_every_size(self, library, rng, op):
        library.assert_right(rng, SHAPES, [name for name, kernel in library.kernels.items() if kernel["op"] == op])

    @pytest.mark.seeds(1, 12)
    def test_random_variants(self, tmp_path, seed):
        rng = np.random.default_rng(seed)
        library = Library({"variant": [random_variant(rng, op) for op in OPS]}, tmp_path, self.machine)
        sizes = (1, 1, 2), (1, 3, 17), (1, 6, 13, 29), (1, 7, 16, 37), (1, 7, 33)
        library.assert_right(rng, [tuple(pick(rng, *options) for options in sizes) for _ in range(6)])

    def test_the_table_lists_what_the_manifest_does(self, library):
        listing = library.run_c(r"""
            int main(void) {
              for (int n = 0; n < LIB_KERNELS; n++) {
                const lib_kernel* k = lib_at(n);
                EXPECT(lib_find(k->name) == k);
                printf("%s %s %d %d %d %d %d %d", k->name, k->op, k->window[0], k->window[1], k->strides[0],
                       k->strides[1], k->dilations[0], k->dilations[1]);
                printf(" %d %d %d %d %d %d", k->pads[0], k->pads[1], k->pads[2], k->pads[3], k->multiplier, k->bias);
                printf(" %s %s %s %d %d %d\n", k->activation, k->dtype, k->compute_dtype, k->rows, k->vectors,
                       k->strip);
              }
              EXPECT(!lib_at(-1) && !lib_at(LIB_KERNELS) && !lib_find(NULL) && !lib_find("") && !lib_find("zebra"));
              EXPECT(!lib_find("conv2d") && !lib_find(CONV "6") && lib_find(CONV));
              return 0;
            }""")
        for line, (name, k) in zip(listing.splitlines(), library.kernels.items(), strict=True):
            numbers = *k["window"], *k["strides"], *k["dilations"], *k["pads"], k["multiplier"], int(k["bias"])
            tiles = (k["tiles"].get(knob, 0) for knob in ("rows", "vectors", "strip"))
            words = name, k["op"], *numbers, k["activation"], k["dtype"], k["compute_dtype"], *tiles
            assert line.split() == [*map(str, words)]

    def test_bad_sizes_get_a_message_from_every_kernel(self, library):
        most, cases = 2**31 - 1, []
        for name, k in library.kernels.items():
            good, is_depthwise = [1, 2, 9, 9, 2 * k["multiplier"]], "depthwise" in k["op"]
            for axis, size in itertools.product(range(5), (0, -1, 2**31, 2**32 + 2, 2**63 - 1, -(2**63))):
                cases.append((name, [*good[:axis], size, *good[axis + 1 :]], "must each be from 1"))
            wide = most // k["multiplier"]
            for sizes in ([most, wide, most, most], [2**16] * 4, [1, 1, most, most], [2**30, 16, 2**30, 16]):
                cases.append((name, [*sizes, sizes[1] * k["multiplier"]], "too large"))
            cases.append((name, [1, 2, 9, 9, 7], "times its multiplier" if is_depthwise else "pointer is null"))
        cases.append(("conv3d", [1] * 5, "the kernel is null"))
        answers = library.ask([Request(name, sizes) for name, sizes, _ in cases])
        assert [(case, answer) for case, answer in zip(cases, answers, strict=True) if case[2] not in answer[0]] == []

    def test_bad_arguments_are_refused_and_nothing_is_written(self, library):
        library.run_c(r"""
            int main(void) {
              const lib_kernel *k = lib_find(CONV), *plain = lib_find("deconv2d_float32_k2x2_s2x2_d1x1_t0l0b0r0");
              lib_sizes s = {1, 1, 2, 2, 1}, huge = {1, 64, 4096, 4096, 64};
              float x[16] = {0}, y[16] = {7};
              int64_t shape[4], bytes;
              char* work;
              EXPECT(lib_workspace(k, &s, 2, &bytes) == LIB_OK && (work = malloc((size_t)bytes)));
              EXPECT(lib_run(k, &s, x, x, x, y, work, bytes - 1, 2) == LIB_SMALL_WORKSPACE);
              EXPECT(lib_run(k, &s, x, x, x, y, work, -1, 2) == LIB_SMALL_WORKSPACE);
              EXPECT(lib_run(NULL, &s, x, x, x, y, NULL, 0, 1) == LIB_NO_KERNEL);
              EXPECT(lib_run(k, NULL, x, x, x, y, NULL, 0, 1) == LIB_BAD_ARGUMENT);
              EXPECT(lib_run(k, &s, NULL, x, x, y, NULL, 0, 1) == LIB_BAD_ARGUMENT);
              EXPECT(lib_run(k, &s, x, NULL, x, y, NULL, 0, 1) == LIB_BAD_ARGUMENT);
              EXPECT(lib_run(k, &s, x, x, NULL, y, NULL, 0, 1) == LIB_BAD_ARGUMENT);
              EXPECT(lib_run(k, &s, x, x, x, NULL, NULL, 0, 1) == LIB_BAD_ARGUMENT);
              EXPECT(lib_run(k, &s, (char*)x + 2, x, x, y, NULL, 0, 1) == LIB_BAD_ARGUMENT);
              EXPECT(lib_run(plain, &s, x, x, x, y, NULL, 0, 1) == LIB_UNWANTED_BIAS);
              EXPECT(lib_run(k, &s, x, x, x, y, NULL, 0, 0) == LIB_BAD_ARGUMENT);
              EXPECT(lib_run(k, &s, x, x, x, y, NULL, 0, -1) == LIB_BAD_ARGUMENT);
              EXPECT(lib_run(k, &s, x, x, x, y, NULL, 0, 1025) == LIB_BAD_ARGUMENT);
              EXPECT(lib_output_shape(k, &s, NULL) == LIB_BAD_ARGUMENT);
              EXPECT(lib_output_shape(NULL, &s, shape) == LIB_NO_KERNEL);
              EXPECT(lib_workspace(k, &s, 1, NULL) == LIB_BAD_ARGUMENT);
              EXPECT(lib_output_shape(k, &huge, shape) == (sizeof(void*) == 4 ? LIB_TOO_LARGE : LIB_OK));
              EXPECT(y[0] == 7 && strstr(lib_message(-1), "no code") && strstr(lib_message(99), "no code"));
              EXPECT(lib_run(k, &s, x, x, x, y, work, bytes, 2) == LIB_OK && y[0] == 0);
              return 0;
            }""")

    def test_several_threads_run_kernels_at_once(self, library):
        library.run_c(r"""
            static lib_sizes sizes = {2, 5, 12, 12, 9};
            static float x[2 * 5 * 144], want[2 * 9 * 144], got[3][2 * 9 * 144];
            static void* work(void* y) {
              for (int n = 0; n < 12; n++) {
                memset(y, 0, sizeof want);
                EXPECT(lib_run(lib_find(CONV), &sizes, x, x, x, y, NULL, 0, 1 + n % 3) == LIB_OK);
                EXPECT(memcmp(y, want, sizeof want) == 0);
              }
              return NULL;
            }
            int main(void) {
              pthread_t threads[3];
              for (int n = 0; n < 2 * 5 * 144; n++) x[n] = (float)(n % 7);
              EXPECT(lib_run(lib_find(CONV), &sizes, x, x, x, want, NULL, 0, 1) == LIB_OK && want[200] > 0);
              for (int n = 0; n < 3; n++) EXPECT(pthread_create(&threads[n], NULL, work, got[n]) == 0);
              for (int n = 0; n < 3; n++) pthread_join(threads[n], NULL);
              return 0;
            }""")

    def test_two_libraries_and_a_model_link_into_one_program(self, library, tmp_path):
        spec = {"variant": {"op": "depthwise_conv2d", "window": 1, "activation": "relu6"}}
        archive, *_ = tw.export_kernels(spec, tmp_path / "other", self.machine.target, name="other")
        x = tw.placeholder([2])
        tw.export(tw.Graph([x], tw.ops.negative(x)), tmp_path / "net", self.machine.target, name="net")
        source = r"""
            #include "other/other.h"
            #include "net/net.h"
            int main(void) {
              lib_sizes s = {1, 1, 1, 1, 2};
              other_sizes t = {1, 2, 1, 1, 2};
              float x = 2, w[18] = {0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 3}, b[2] = {0.5f, 1}, y[2], z[2];
              net_model* model;
              net_tensor input = {NULL, 8, 1, {2}}, output = {NULL, 8, 1, {2}};
              input.data = z, output.data = y;
              EXPECT(lib_run(lib_find(CONV), &s, &x, w, b, y, NULL, 0, 2) == LIB_OK);
              EXPECT(other_run(other_at(0), &t, y, b, NULL, z, NULL, 0, 2) == OTHER_OK);
              EXPECT(net_open(WEIGHTS, 2, &model) == NET_OK && net_run(model, &input, &output, NULL) == NET_OK);
              EXPECT(y[0] == -1.25f && y[1] == -6);
              return 0;
            }"""
        weights = f"-DWEIGHTS={json.dumps(str(tmp_path / 'net/net.weights'))}"
        library.run_c(source, archive, tmp_path / "net/net.o", "-iquote", tmp_path, weights)
