"""What every exported library has: memory, threads, and the messages of its codes."""

import string
from collections.abc import Mapping

from tilewright.backends.cpu.llvm.builder import Module
from tilewright.runtime import abi
from tilewright.target import Target

GENERAL = {
    "OK": "no error",
    "BAD_ARGUMENT": f"a pointer is null, or the number of threads is not from 1 to {abi.MAX_THREADS}",
    "NO_WEIGHTS": "the file of weights cannot be opened; pass the path of the one that came with this code",
    "BAD_WEIGHTS": "the file of weights is truncated, altered or another export's; copy it again",
    "WRONG_PROCESSOR": "this processor cannot run the code",
    "NO_MEMORY": "out of memory; use smaller inputs",
    "NO_THREADS": "the threads cannot be started; ask for fewer",
}
"""The first codes. Those that follow are the model's own, for bad shapes and indices."""
CODES = {name: code for code, name in enumerate(GENERAL)}


class Messages:
    def __init__(self, named: Mapping[str, str] = GENERAL, owner: str = "model") -> None:
        self.unknown = f"that is no code of this {owner}'s"
        self.texts = list(named.values())
        self.named = {name: code for code, name in enumerate(named)}

    def add(self, text: str) -> int:
        """Return a new code, which has this message."""
        self.texts.append(text)
        return len(self.texts) - 1


# An arena has its size in front of it. The source that follows this must define `void @shut_down(i32 process)`.
_SHARED = """
declare i32 @posix_memalign(ptr, $size, $size)
declare i32 @madvise(ptr, $size, i32)
declare ptr @memcpy(ptr, ptr, $size)
declare ptr @memset(ptr, i32, $size)
declare void @free(ptr)
declare i32 @getpid()
declare i32 @sched_yield()
declare ptr @tw_missing()
declare i32 @tw_pool_start(ptr, i64)
declare i1 @tw_pool_stop(ptr, i64)

@tw_pool = global [$POOL_BYTES x i8] zeroinitializer, align 128
@zeros = global [$ZEROS x i8] zeroinitializer, align 64
@started = global i64 1
@holder = global i32 0
@process = global i32 0
@llvm.global_dtors = appending global [1 x {i32, ptr, ptr}] [{i32, ptr, ptr} {i32 65535, ptr @unload, ptr null}]

; Large blocks ask for huge pages.
define ptr @tw_allocate(i64 %bytes) nounwind {
entry:
  %slot = alloca ptr
  %fits = icmp ult i64 %bytes, $MOST_BYTES
  br i1 %fits, label %allocate, label %none
allocate:
  %is_large = icmp uge i64 %bytes, 1048576
  %alignment = select i1 %is_large, $size 2097152, $size 64
  %padded = add i64 %bytes, 64
  %length = $narrow i64 %padded to $size
  %errno = call i32 @posix_memalign(ptr %slot, $size %alignment, $size %length)
  %failed = icmp ne i32 %errno, 0
  br i1 %failed, label %none, label %advise
advise:
  %block = load ptr, ptr %slot
  %advised = select i1 %is_large, $size %length, $size 0
  call i32 @madvise(ptr %block, $size %advised, i32 $HUGE_PAGES)
  ret ptr %block
none:
  ret ptr null
}

; Frees a block from `tw_allocate`. The C library might keep a large one's pages, so they go to the system first.
define internal void @discard(ptr %block, i64 %bytes) nounwind {
entry:
  %is_large = icmp uge i64 %bytes, 1048576
  br i1 %is_large, label %advise, label %free
advise:
  %whole_pages = and i64 %bytes, -65536
  %length = $narrow i64 %whole_pages to $size
  call i32 @madvise(ptr %block, $size %length, i32 $DONT_NEED)
  br label %free
free:
  call void @free(ptr %block)
  ret void
}

; Makes the arena in `slot` hold `bytes`, and keeps the first `keep` of them. Returns its memory, or null.
define ptr @tw_grow(ptr %slot, i64 %bytes, i64 %keep) nounwind {
entry:
  %old = load ptr, ptr %slot
  %old.memory = getelementptr i8, ptr %old, i64 64
  %is_absent = icmp eq ptr %old, null
  br i1 %is_absent, label %allocate, label %measure
measure:
  %room = load i64, ptr %old
  %is_enough = icmp uge i64 %room, %bytes
  br i1 %is_enough, label %same, label %allocate
same:
  ret ptr %old.memory
allocate:
  %new = call ptr @tw_allocate(i64 %bytes)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %none, label %move
move:
  store i64 %bytes, ptr %new
  %memory = getelementptr i8, ptr %new, i64 64
  %kept = $narrow i64 %keep to $size
  call ptr @memcpy(ptr %memory, ptr %old.memory, $size %kept)
  call void @free(ptr %old)
  store ptr %new, ptr %slot
  ret ptr %memory
none:
  ret ptr null
}

; Takes the library's lock, and returns the id of the process; or 0, if that many attempts fail.
; A forked child starts over with no workers, whatever its parent's threads were doing.
define internal i32 @lock(i64 %attempts) nounwind {
entry:
  %self = call i32 @getpid()
  br label %try
try:
  %left = phi i64 [%attempts, %entry], [%fewer, %wait]
  %holder = atomicrmw xchg ptr @holder, i32 %self acquire
  %is_taken = icmp eq i32 %holder, %self
  br i1 %is_taken, label %wait, label %locked
wait:
  call i32 @sched_yield()
  %fewer = sub i64 %left, 1
  %is_last = icmp eq i64 %fewer, 0
  br i1 %is_last, label %failed, label %try
failed:
  ret i32 0
locked:
  %owner = load i32, ptr @process
  %is_ours = icmp eq i32 %owner, %self
  br i1 %is_ours, label %done, label %reset
reset:
  %used = load i64, ptr @started
  %records = mul i64 %used, $RECORD
  %used.bytes = add i64 %records, $RECORD
  %cleared = $narrow i64 %used.bytes to $size
  call ptr @memset(ptr @tw_pool, i32 0, $size %cleared)
  store i64 1, ptr @started
  store i32 %self, ptr @process
  br label %done
done:
  ret i32 %self
}

define internal void @unlock() nounwind {
  store atomic i32 0, ptr @holder release, align 4
  ret void
}

; Runs at dlclose and at exit. The lock may never come free, if it is a signal's handler that exits.
define internal void @unload() nounwind {
entry:
  %self = call i32 @lock(i64 1000000)
  %failed = icmp eq i32 %self, 0
  br i1 %failed, label %done, label %locked
locked:
  call void @shut_down(i32 %self)
  call void @unlock()
  br label %done
done:
  ret void
}

; The caller has the lock.
define internal void @stop_workers() nounwind {
  %started = load i64, ptr @started
  %are_stopped = call i1 @tw_pool_stop(ptr @tw_pool, i64 %started)
  %left = select i1 %are_stopped, i64 1, i64 %started
  store i64 %left, ptr @started
  ret void
}

; Has at least this many threads in the pool.
define i32 @tw_threads(i64 %wanted) nounwind {
entry:
  call i32 @lock(i64 $FOR_EVER)
  br label %count
count:
  %started = load i64, ptr @started
  %is_short = icmp slt i64 %started, %wanted
  br i1 %is_short, label %start, label %done
start:
  %errno = call i32 @tw_pool_start(ptr @tw_pool, i64 %started)
  %failed = icmp ne i32 %errno, 0
  br i1 %failed, label %done, label %more
more:
  %next = add i64 %started, 1
  store i64 %next, ptr @started
  br label %count
done:
  %code = phi i32 [0, %count], [$NO_THREADS, %start]
  call void @unlock()
  ret i32 %code
}

define ptr @${name}_message(i32 %code) nounwind {
entry:
  %is_processor = icmp eq i32 %code, $WRONG_PROCESSOR
  br i1 %is_processor, label %processor, label %listed
processor:
  %missing = call ptr @tw_missing()
  %suits = icmp eq ptr %missing, null
  br i1 %suits, label %listed, label %named
named:
  ret ptr %missing
listed:
  %is_known = icmp ult i32 %code, $MESSAGES
  %which = select i1 %is_known, i32 %code, i32 $MESSAGES
  %at = getelementptr ptr, ptr @messages, i32 %which
  %text = load ptr, ptr %at
  ret ptr %text
}
"""


def most_bytes(target: Target) -> int:
    """The largest block of memory that the target's addresses allow."""
    return 2**46 if "64" in target.triple.partition("-")[0] else 2**31 - 2**22


def with_support(source: str, name: str, messages: Messages, target: Target, **constants: object) -> str:
    """A module of the shared functions and `source`, in which `$size` is C's size_t and each code has its name."""
    module = Module()
    is_wide = most_bytes(target) > 2**32
    texts = [module.string_constant(text) for text in (*messages.texts, messages.unknown)]
    module.functions.append(f"@messages = constant [{len(texts)} x ptr] [{', '.join(map(str, texts))}]")
    constants |= {
        "POOL_BYTES": (abi.MAX_THREADS + 1) * abi.POOL_RECORD_BYTES,
        "RECORD": abi.POOL_RECORD_BYTES,
        "MAX_THREADS": abi.MAX_THREADS,
        "MOST_BYTES": most_bytes(target),
        "HUGE_PAGES": 14 if "linux" in target.triple else 0,
        "DONT_NEED": 4,
        "POINTER_BYTES": 8 if is_wide else 4,
        "FOR_EVER": -1,
        "ZEROS": 2 * abi.ZEROS_REACH,
        "MESSAGES": len(messages.texts),
    }
    size = {"size": "i64", "narrow": "bitcast"} if is_wide else {"size": "i32", "narrow": "trunc"}
    module.functions.append(string.Template(_SHARED + source).substitute(constants | messages.named | size, name=name))
    return str(module)
