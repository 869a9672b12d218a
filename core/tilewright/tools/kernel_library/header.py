"""A kernel library's C header."""

import string
import textwrap
from collections.abc import Sequence

from tilewright.backends.cpu.llvm.library.table import PROBLEMS
from tilewright.target import Target
from tilewright.tools.kernel_library.variant import KernelVariant

_HEADER = string.Template("""\
/* The kernel library `$name`, compiled by tilewright for $target.
 *
 * Link lib$name.a, with -pthread. Nothing else is needed but the C library.
$needs
 *
 * Tensors are row-major and have the kernel's dtype. With C channels, O filters and a multiplier of M:
 *
 *     input    (batch, C, height, width)
 *     weights  conv2d (O, C, KH, KW); deconv2d (C, O, KH, KW); depthwise (C, M, KH, KW), where O = C * M
 *     bias     (O)
 *     output   (batch, O, as ${name}_output_shape says)
 *
 * The kernels are:
 *
$names
 */
#ifndef ${NAME}_TILEWRIGHT_KERNELS_H
#define ${NAME}_TILEWRIGHT_KERNELS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { ${NAME}_KERNELS = $count };

/* What the functions return. On failure they have written nothing. */
enum {
$codes
};

/* What is fixed about a kernel. Only pointers from ${name}_find and ${name}_at can be passed on; a copy cannot. */
typedef struct {
  const char* name;
  const char* op;
  int32_t window[2], strides[2], dilations[2]; /* height, width */
  int32_t pads[4];                             /* top, left, bottom, right; a deconvolution crops by them */
  int32_t multiplier, bias;
  const char *activation, *dtype, *compute_dtype;
  int32_t rows, vectors, strip; /* the tiles; 0 where the spec left them open */
} ${name}_kernel;

/* The input's shape, and the output's number of channels. */
typedef struct {
  int64_t batch, channels, height, width, filters;
} ${name}_sizes;

/* The kernel of this name, or NULL. */
const ${name}_kernel* ${name}_find(const char* name);

/* The kernels in the order of their names, from 0; NULL past the last. */
const ${name}_kernel* ${name}_at(int number);

int ${name}_output_shape(const ${name}_kernel* kernel, const ${name}_sizes* sizes, int64_t shape[4]);

/* How much workspace a run takes, with these sizes and threads. */
int ${name}_workspace(const ${name}_kernel* kernel, const ${name}_sizes* sizes, int threads, int64_t* bytes);

/* Runs a kernel. Tensors are aligned as their elements are, and neither the output nor the workspace overlaps anything.
 * `bias` is NULL if the kernel has none. The workspace needs no alignment and keeps nothing between runs; if it is
 * NULL, one is allocated and freed. `threads` counts the caller's. The others are started when first needed, and
 * sleep when idle; with 1, none is. Several threads may run kernels at once, each with a workspace of its own. */
int ${name}_run(const ${name}_kernel* kernel, const ${name}_sizes* sizes,
    const void* input, const void* weights, const void* bias, void* output,
    void* workspace, int64_t workspace_bytes, int threads);

/* Ends the library's threads and waits for them, unless a kernel is using them. A later run starts new ones.
 * Unloading a shared library that holds the kernels does this too. */
void ${name}_stop(void);

/* A sentence on the cause of a code. Do not free it. */
const char* ${name}_message(int code);

#ifdef __cplusplus
}
#endif
#endif
""")


def header(name: str, variants: Sequence[KernelVariant], target: Target) -> str:
    features = ", ".join(target.features)
    needs = f"The processor must have {features}." if features else "Any processor of the family will do."
    return _HEADER.substitute(
        name=name,
        NAME=name.upper(),
        target=target,
        needs=textwrap.fill(needs, 117, initial_indent=" * ", subsequent_indent=" * "),
        names="\n".join(f" *     {variant.name}" for variant in variants),
        count=len(variants),
        codes=",\n".join(f"  {name.upper()}_{word} = {code}" for code, word in enumerate(PROBLEMS)),
    )


def struct_fields(variant: KernelVariant) -> list[str | int]:
    """The members of the header's kernel, in order."""
    v = variant
    numbers = *v.window, *v.strides, *v.dilations, *v.pads, v.multiplier, int(v.bias)
    return [v.name, v.op, *numbers, v.activation, v.dtype, v.compute_dtype, *v.tiles]
