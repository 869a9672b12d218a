"""The binary interface between generated CPU code, the thread pool and the loader.

    i64  tw_run<phase>(ptr caller_buffers, ptr sizes, ptr weights, ptr arena, ptr context)
    void kernel(ptr arguments, ptr sizes, ptr workspace, ptr context)
    void tw_parallel(ptr pool, ptr task, ptr closure, i64 count, i64 threads)
    void task(ptr closure, i64 begin, i64 end, i64 worker)
    i32  tw_pool_start(ptr pool, i64 worker)
    i1   tw_pool_stop(ptr pool, i64 threads)

Every array is of 8-byte slots. A phase returns 0, or 1 + the step that failed; `tw_pool_start` returns 0 or an errno.
"""

import enum

from tilewright.runtime.plan import Signature

ENTRY = "tw_run"
POOL_OBJECT = "pool"

MAX_THREADS = 1024
POOL_RECORD_BYTES = 512
"""A pool is zeroed memory: one record for itself, then one per thread."""

ZEROS_REACH = 128 << 10
"""A read of padding is sent to a block of zeros, and may land this many bytes to either side of its middle."""


class Context(enum.IntEnum):
    """The slots of a run's context."""

    STATUS = 0
    THREADS = 1
    POOL = 2
    PARALLEL = 3
    WORKER_MEMORY = 4
    WORKER_BYTES = 5
    ZEROS = 6
    TIMES = 7
    """Null, or an array that gets a `timespec` before each step and after the last. An export has no such slots."""
    CLOCK = 8
    """The address of `clock_gettime`, and then the clock to pass it."""
    CLOCK_ID = 9


def tensor_rank(signature: Signature) -> int:
    """The length of `shape` in an export's `struct { void* data; int64_t bytes, rank, shape[]; }`."""
    return max([1, *(len(info.shape) for info in (*signature.inputs, *signature.outputs))])
