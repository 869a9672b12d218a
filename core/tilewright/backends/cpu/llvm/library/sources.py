"""An export's C header, and a small program that uses it."""

import contextlib
import re
import string
import textwrap
from collections.abc import Iterator, Sequence

from tilewright.backends.cpu.llvm.library.support import CODES
from tilewright.errors import Error
from tilewright.ir.index import Dim, as_index
from tilewright.runtime import abi
from tilewright.runtime.plan import Signature
from tilewright.runtime.sizes import Sizes

_HEADER = string.Template("""\
/* The model `$name`, compiled by tilewright for $target.
 *
 * Link $name.o or lib$name.so, with -pthread. Nothing else is needed but the C library and $name.weights.
$needs
 *
$tensors
 *
 * Tensors are row-major. A size that is a name is open: each run takes it from the inputs, or with a # from their data.
 * A bool is one byte, 0 or 1. A float16 or a bfloat16 is its 16 bits.
 * A type of fewer bits, such as int4, has the low bits of a byte to itself.
 */
#ifndef ${NAME}_TILEWRIGHT_H
#define ${NAME}_TILEWRIGHT_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { ${NAME}_INPUTS = $inputs, ${NAME}_OUTPUTS = $outputs, ${NAME}_COUNTS = $counts, ${NAME}_MAX_RANK = $rank };

/* What open and run return. Higher codes are for a bad shape or index; ${name}_message explains every one. */
enum {
$codes
};

typedef struct ${name}_model ${name}_model;

typedef struct {
  void* data;    /* aligned as its elements are */
  int64_t bytes; /* the room at data */
  int64_t rank;
  int64_t shape[${NAME}_MAX_RANK];
} ${name}_tensor;

/* Checks the processor, then reads and checks the weights. A run will use `threads` threads, the caller's included:
 * one for each physical core is best. The first run starts them. They sleep when idle.
 * On failure `*model` is NULL. */
int ${name}_open(const char* weights_path, int threads, ${name}_model** model);

/* Runs the model on ${NAME}_INPUTS inputs, which it only reads, and fills in the rank and shape of each output.
 * An output whose data is NULL is allocated, and is yours to pass to ${name}_free; on failure none is.
 * Any other must have room enough, and overlap nothing; if it has too little, its shape says how much it takes.
 * `counts` may be NULL, or gets the ${NAME}_COUNTS sizes that came from data.
 * Several threads may run one model at once, and so may a forked child. */
int ${name}_run(${name}_model* model, const ${name}_tensor* inputs, ${name}_tensor* outputs, int64_t* counts);
$run_seeded
void ${name}_free(void* data);

/* Frees the model, on which no run may still be going. NULL is allowed.
 * Closing the last open model also ends the threads and waits for them, so that the library can be unloaded. */
void ${name}_close(${name}_model* model);

/* A sentence on the cause of a code. Do not free it. */
const char* ${name}_message(int code);

#ifdef __cplusplus
}
#endif
#endif
""")

_RUN_SEEDED = string.Template("""
/* The model has random operators. ${name}_run $source.
 * This function instead gives the values of run number `run`, counted from 0, of a model with this seed. */
int ${name}_run_seeded(${name}_model* model, const ${name}_tensor* inputs, ${name}_tensor* outputs, int64_t* counts,
    uint64_t seed, uint64_t run);
""")

_EXAMPLE = string.Template("""\
/* Runs `$name` on zeros, and prints the shapes of its outputs.
 *
 *     cc example.c $name.o -pthread -o example && ./example $name.weights
 */
#include <stdio.h>
#include <stdlib.h>

#include "$name.h"

int main(int argc, char** argv) {
  ${name}_model* model;
  ${name}_tensor outputs[${NAME}_OUTPUTS + 1] = {{0}};
  /* Data, bytes, rank and shape. Any size that is a name may be changed. */
  ${name}_tensor inputs[${NAME}_INPUTS + 1] = {
$inputs
  };

  int code = ${name}_open(argc > 1 ? argv[1] : "$name.weights", 2, &model);
  for (int n = 0; n < ${NAME}_INPUTS; n++) inputs[n].data = calloc((size_t)inputs[n].bytes + 1, 1);
  if (code == ${NAME}_OK) code = ${name}_run(model, inputs, outputs, NULL);
  if (code != ${NAME}_OK) fprintf(stderr, "error: %s\\n", ${name}_message(code));

  for (int n = 0; n < ${NAME}_OUTPUTS && code == ${NAME}_OK; n++) {
    printf("output %d:", n);
    for (int axis = 0; axis < outputs[n].rank; axis++) printf(" %lld", (long long)outputs[n].shape[axis]);
    printf("\\n");
    ${name}_free(outputs[n].data);
  }
  for (int n = 0; n < ${NAME}_INPUTS; n++) free(inputs[n].data);
  ${name}_close(model);
  return code != ${NAME}_OK;
}
""")
_SIZES_TO_TRY = (8, 32, 64, 128, 224, 256, 384, 512, *range(1, 512))


def header(name: str, signature: Signature, target: str, features: Sequence[str], seed: int | None) -> str:
    sides = ("input", signature.given_inputs), ("output", signature.outputs)
    tensors = [f" *     {side} {n}: {_comment(str(info))}" for side, infos in sides for n, info in enumerate(infos)]
    needs = f"The processor must have {', '.join(features)}." if features else "Any processor of the family will do."
    source = "takes a seed from the system at each call" if seed is None else f"goes through the runs of seed {seed}"
    return _HEADER.substitute(
        name=name,
        NAME=name.upper(),
        target=_comment(target),
        needs=textwrap.fill(needs, 117, initial_indent=" * ", subsequent_indent=" * "),
        tensors="\n".join(tensors),
        inputs=len(signature.given_inputs),
        outputs=len(signature.outputs),
        run_seeded=_RUN_SEEDED.substitute(name=name, source=source) if signature.is_random else "",
        counts=len(signature.counted),
        rank=abi.tensor_rank(signature),
        codes=",\n".join(f"  {name.upper()}_{word} = {code}" for word, code in CODES.items()),
    )


def example(name: str, signature: Signature) -> str:
    def lines() -> Iterator[str]:
        for info, shape in zip(signature.given_inputs, _example_shapes(signature), strict=True):
            size = " * ".join([f"INT64_C({info.dtype.bytes})", *map(str, shape)])
            sizes = ", ".join(map(str, shape or [0]))
            yield f"      {{NULL, {size}, {len(shape)}, {{{sizes}}}}}, /* {_comment(str(info))} */"
        yield "      {0},"

    return _EXAMPLE.substitute(name=name, NAME=name.upper(), inputs="\n".join(lines()))


def _example_shapes(signature: Signature) -> list[list[int]]:
    """Shapes that pass the model's checks: a batch of 1 if that can be, and one value for all other open sizes."""
    batches = {as_index(info.shape[0]).atom for info in signature.given_inputs if len(info.shape) > 1}

    def shapes(batch: int, other: int) -> list[list[int]]:
        values: dict[Dim, int] = {dim: batch if dim in batches else other for dim in signature.dims}
        sizes = Sizes(signature, values, {})
        return [[sizes[size] for size in info.shape] for info in signature.given_inputs]

    for size in _SIZES_TO_TRY:
        for candidate in (shapes(1, size), shapes(size, size)):
            with contextlib.suppress(Error):
                Sizes.of_inputs(signature, *candidate)
                return candidate
    return shapes(1, _SIZES_TO_TRY[0])


def _comment(text: str) -> str:
    """Names come from the user's file, and must not end the comment that they stand in."""
    printable = "".join(char if char.isprintable() else "_" for char in text)
    return re.sub(r"\\|(?<=\?)\?|(?<=\*)/|(?<=/)\*", "_", printable)
