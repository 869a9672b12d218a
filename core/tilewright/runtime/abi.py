"""The binary interface between generated CPU code, the thread pool and whatever runs them.

    i64  tw_run(ptr frame)
    void kernel(ptr arguments, ptr sizes, ptr workspace, ptr context)
    void tw_parallel(ptr pool, ptr task, ptr closure, i64 count, i64 threads)
    void task(ptr closure, i64 begin, i64 end, i64 worker)
    i32  tw_pool_start(ptr pool, i64 worker)
    i1   tw_pool_stop(ptr pool, i64 threads)

Every array is of 8-byte slots. `tw_pool_start` returns 0 or an errno.

`tw_run` is the compiled Plan. It keeps all of a run's state in a frame, and calls nothing of the system's. When it
needs memory it returns, and the next call with the same frame goes on from there. So the same code serves Python, a C
program and an emulator with no C library.
"""

import enum

from tilewright.ir.index import Dim
from tilewright.runtime.plan import ARENA, WEIGHTS, Append, Plan, ReadSize, Reserve, SetSizes, Signature, Swap, While

ENTRY = "tw_run"
POOL_OBJECT = "pool"

MAX_THREADS = 1024
POOL_RECORD_BYTES = 512
"""A pool is zeroed memory: one record for itself, then one per thread."""

ZEROS_REACH = 128 << 10
"""A read of padding is sent to a block of zeros, and may land this many bytes to either side of its middle."""


class RunOutcome(enum.IntEnum):
    """What `tw_run` returns, unless it fails. A failure is its positive number among the Plan's `Failures`."""

    DONE = 0
    NEEDS_MEMORY = -1
    """Give the buffer at `WANTED_RECORD` new memory, and call again."""
    PAUSED = -2
    """A loop has run for a while. Handle signals, and call again."""


class Context(enum.IntEnum):
    """The first slots of a frame, which kernels see as their context."""

    STATUS = 0
    THREADS = 1
    POOL = 2
    PARALLEL = 3
    WORKER_MEMORY = 4
    WORKER_BYTES = 5
    ZEROS = 6
    TIMES = 7
    """Null, or an array with the latest time, and then each launch's total nanoseconds and number of calls."""
    CLOCK = 8
    """The address of `clock_gettime`, and then the clock to pass it. With null, a run never pauses."""
    CLOCK_ID = 9
    RESUME = 10
    """Where `tw_run` goes on. Null starts a run."""
    WANTED_RECORD = 11
    """The slot at which a buffer's record starts, how many bytes it wants, and how many of its old ones to keep."""
    WANTED_BYTES = 12
    KEPT_BYTES = 13
    USED_BYTES = 14
    """The sum of `BufferRecord.NEEDED` over the buffers."""
    PAUSE_AT = 15
    OVERFLOWED = 16
    """Not zero once some arithmetic on sizes has overflowed."""


class BufferRecord(enum.IntEnum):
    """The slots that a frame has for each buffer. For the weights, the inputs and the outputs only `DATA` counts."""

    DATA = 0
    CAPACITY = 1
    NEEDED = 2
    """The most bytes that this run has asked of the memory."""


class FrameLayout:
    """A frame is a `Context`, a `BufferRecord` for each buffer, and the value of each size. All start as zeros.

    The records are those of the weights, the inputs, the outputs, the arena and the Plan's own buffers, in that order.
    The sizes are the signature's, then the Plan's own, and then the named sizes that the code works out.
    """

    def __init__(self, plan: Plan) -> None:
        buffers = [WEIGHTS, *plan.input_buffers, *plan.output_buffers, ARENA]
        dims = plan.signature.dims
        for statement in plan.statements:
            match statement:
                case Reserve() | Append():
                    buffers.append(statement.buffer)
                case Swap():
                    buffers += [statement.first, statement.second]
                case ReadSize():
                    dims.append(statement.dim)
                case SetSizes():
                    dims += statement.dims
                case While():
                    dims.append(statement.iteration)
        self.records = {name: len(Context) + len(BufferRecord) * n for n, name in enumerate(dict.fromkeys(buffers))}
        """The slot at which each buffer's record starts."""
        self.weights = self.records[WEIGHTS]
        self.first_input = self.weights + len(BufferRecord)
        self.first_output = self.first_input + len(BufferRecord) * len(plan.input_buffers)
        self.arena = self.records[ARENA]
        self.callers = slice(self.first_input, self.arena, len(BufferRecord))
        """The slots that have the addresses of the inputs and then the outputs."""
        self.first_size = len(Context) + len(BufferRecord) * len(self.records)
        self.dims: dict[Dim, int] = {dim: slot for slot, dim in enumerate(dict.fromkeys(dims), self.first_size)}
        """The slot of each size, but for the named ones."""
        self.first_named = self.first_size + len(self.dims)
        """The code generator gives out the slots from here on."""
        self.length = self.first_named + len(plan.named_sizes())


def tensor_rank(signature: Signature) -> int:
    """The length of `shape` in an export's `struct { void* data; int64_t bytes, rank, shape[]; }`."""
    return max([1, *(len(info.shape) for info in (*signature.inputs, *signature.outputs))])
