"""What the compiler is told of the machine."""

import tilewright as tw
from tilewright.plugin.backend import GPUTarget, Options


def describe(options: Options) -> GPUTarget:
    if options.variant or options.device is not None:
        raise tw.Error("target 'c99' has no variants and no devices; use plain 'c99', and leave out device=")
    keys = ("c99", "serial")
    return GPUTarget(name="c99", keys=keys, max_threads=1, thread_axes=(), scopes=(), converts_float16=False)
