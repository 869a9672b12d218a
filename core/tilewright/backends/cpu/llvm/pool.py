"""The thread pool, in LLVM IR over pthreads. `runtime.abi` has its interface.

The caller is thread 0. It deals each thread a contiguous range of iterations, so that a thread meets the data that it
wrote in the kernel before. A thread that runs out takes chunks from the others' ranges.

The threads form a tree, in which each starts its own few children and waits for them. So starting and ending a loop
takes time in proportion to the logarithm of their number. Each worker has a mailbox:

    IDLE -> POSTED    its parent has a job            POSTED -> RUNNING -> IDLE    the worker takes it, and finishes
    POSTED -> IDLE    the others finished it first    IDLE -> ASLEEP               the worker has spun long enough
    IDLE or ASLEEP -> QUIT    the pool is being stopped

So no thread waits for a worker that has not started, and busy cores slow a run only gently. The pool serves one
parallel loop at a time; a caller that finds it taken runs its own loop alone.
"""

import string

from tilewright.runtime import abi
from tilewright.target import Target
from tilewright.target.extensions import family

CHUNKS_PER_THREAD = 64
"""A range is taken in about so many chunks, if it has as many iterations."""

_CONSTANTS = {
    "IDLE": 0, "POSTED": 1, "RUNNING": 2, "ASLEEP": 3, "QUIT": 4,
    # Offsets in the pool's own record, whose first word says that it is taken.
    "task": 128, "closure": 136, "threads": 144, "chunk": 152,
    # Offsets in a thread's record, whose first word is its mailbox.
    "next": 128, "end": 136, "mutex": 256, "wake": 384, "thread": 488, "pool": 496, "id": 504,
    "RECORD": abi.POOL_RECORD_BYTES,
    "CHUNKS_PER_THREAD": CHUNKS_PER_THREAD,
    # The children of thread n are the threads from CHILDREN * n + 1 on.
    "CHILDREN": 8,
    # A waiting thread yields its core once in YIELD_MASK + 1 spins, and an idle one sleeps after SPINS: 0.3 to 1 ms.
    "YIELD_MASK": 127, "SPINS": 16384,
}  # fmt: skip

_PAUSE = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.isb(i32)", "call void @llvm.aarch64.isb(i32 15)"),
    "arm": ("declare void @llvm.arm.hint(i32)", "call void @llvm.arm.hint(i32 1)"),
}

_SOURCE = string.Template("""
$declare_pause
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @pthread_cond_destroy(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

define internal ptr @record(ptr %pool, i64 %id) nounwind {
  %record = getelementptr [$RECORD x i8], ptr %pool, i64 %id, i64 $RECORD
  ret ptr %record
}

define internal void @relax(i64 %spins) nounwind {
  $pause
  %phase = and i64 %spins, $YIELD_MASK
  %due = icmp eq i64 %phase, $YIELD_MASK
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

; Run chunks of this thread's range, then of each other's, until none are left.
define internal void @drain(ptr %pool, i64 %id) nounwind {
entry:
  %task.at = getelementptr i8, ptr %pool, i64 $task
  %closure.at = getelementptr i8, ptr %pool, i64 $closure
  %threads.at = getelementptr i8, ptr %pool, i64 $threads
  %chunk.at = getelementptr i8, ptr %pool, i64 $chunk
  %task = load ptr, ptr %task.at
  %closure = load ptr, ptr %closure.at
  %threads = load i64, ptr %threads.at
  %chunk = load i64, ptr %chunk.at
  br label %range
range:
  %visited = phi i64 [0, %entry], [%visited.next, %exhausted]
  %unwrapped = add i64 %id, %visited
  %owner = urem i64 %unwrapped, %threads
  %record = call ptr @record(ptr %pool, i64 %owner)
  %next.at = getelementptr i8, ptr %record, i64 $next
  %end.at = getelementptr i8, ptr %record, i64 $end
  %end = load i64, ptr %end.at
  ; Most ranges are used up by now. Threads can read a cache line all at once, but would take turns to write it.
  %seen = load atomic i64, ptr %next.at monotonic, align 8
  %left = icmp slt i64 %seen, %end
  br i1 %left, label %take, label %exhausted
take:
  %begin = atomicrmw add ptr %next.at, i64 %chunk monotonic
  %any = icmp slt i64 %begin, %end
  br i1 %any, label %run, label %exhausted
run:
  %full = add i64 %begin, %chunk
  %stop = call i64 @llvm.smin.i64(i64 %full, i64 %end)
  call void %task(ptr %closure, i64 %begin, i64 %stop, i64 %id)
  br label %take
exhausted:
  %visited.next = add i64 %visited, 1
  %more = icmp slt i64 %visited.next, %threads
  br i1 %more, label %range, label %done
done:
  ret void
}

; Give a worker the pool's job, and wake it if it is asleep.
define internal void @post_job(ptr %record) nounwind {
  %before = atomicrmw xchg ptr %record, i64 $POSTED acq_rel
  %asleep = icmp eq i64 %before, $ASLEEP
  br i1 %asleep, label %rouse, label %done
rouse:
  %mutex = getelementptr i8, ptr %record, i64 $mutex
  %wake = getelementptr i8, ptr %record, i64 $wake
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %wake)
  br label %done
done:
  ret void
}

; Wait for a worker to finish the job, or take the job back if the worker has not started.
define internal void @join_job(ptr %record) nounwind {
entry:
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [0, %retract], [%spins.next, %wait]
  %state = load atomic i64, ptr %record acquire, align 8
  switch i64 %state, label %done [i64 $POSTED, label %retract  i64 $RUNNING, label %wait]
retract:
  cmpxchg ptr %record, i64 $POSTED, i64 $IDLE acq_rel acquire
  br label %poll
wait:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %poll
done:
  ret void
}

; One thread's part in the job. When it returns, no chunk is left, and none of the threads below it is running one.
define internal void @serve_job(ptr %pool, i64 %id) nounwind {
entry:
  %threads.at = getelementptr i8, ptr %pool, i64 $threads
  %threads = load i64, ptr %threads.at
  %elders = mul i64 %id, $CHILDREN
  %first = add i64 %elders, 1
  %full = add i64 %first, $CHILDREN
  %end = call i64 @llvm.smin.i64(i64 %full, i64 %threads)
  %any = icmp slt i64 %first, %end
  br i1 %any, label %post, label %run
post:
  %posting = phi i64 [%first, %entry], [%posting.next, %post]
  %posted = call ptr @record(ptr %pool, i64 %posting)
  call void @post_job(ptr %posted)
  %posting.next = add i64 %posting, 1
  %post.more = icmp slt i64 %posting.next, %end
  br i1 %post.more, label %post, label %run
run:
  call void @drain(ptr %pool, i64 %id)
  br i1 %any, label %join, label %done
join:
  %joining = phi i64 [%first, %run], [%joining.next, %join]
  %joined = call ptr @record(ptr %pool, i64 %joining)
  call void @join_job(ptr %joined)
  %joining.next = add i64 %joining, 1
  %join.more = icmp slt i64 %joining.next, %end
  br i1 %join.more, label %join, label %done
done:
  ret void
}

define internal ptr @work(ptr %record) nounwind {
entry:
  %pool.at = getelementptr i8, ptr %record, i64 $pool
  %id.at = getelementptr i8, ptr %record, i64 $id
  %mutex = getelementptr i8, ptr %record, i64 $mutex
  %wake = getelementptr i8, ptr %record, i64 $wake
  %pool = load ptr, ptr %pool.at
  %id = load i64, ptr %id.at
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [0, %run], [0, %claim], [0, %woken], [%spins.next, %wait]
  %state = load atomic i64, ptr %record monotonic, align 8
  switch i64 %state, label %wait [i64 $POSTED, label %claim  i64 $QUIT, label %quit]
quit:
  ret ptr null
claim:
  %claim.result = cmpxchg ptr %record, i64 $POSTED, i64 $RUNNING acquire monotonic
  %claimed = extractvalue {i64, i1} %claim.result, 1
  br i1 %claimed, label %run, label %poll
run:
  call void @serve_job(ptr %pool, i64 %id)
  store atomic i64 $IDLE, ptr %record release, align 8
  br label %poll
wait:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  %patient = icmp slt i64 %spins.next, $SPINS
  br i1 %patient, label %poll, label %doze
doze:
  call i32 @pthread_mutex_lock(ptr %mutex)
  cmpxchg ptr %record, i64 $IDLE, i64 $ASLEEP acq_rel acquire
  br label %check
check:
  %now = load atomic i64, ptr %record acquire, align 8
  %asleep = icmp eq i64 %now, $ASLEEP
  br i1 %asleep, label %sleep, label %woken
sleep:
  call i32 @pthread_cond_wait(ptr %wake, ptr %mutex)
  br label %check
woken:
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %poll
}

define i32 @tw_pool_start(ptr %pool, i64 %id) nounwind {
  %record = call ptr @record(ptr %pool, i64 %id)
  %thread = getelementptr i8, ptr %record, i64 $thread
  %pool.at = getelementptr i8, ptr %record, i64 $pool
  %id.at = getelementptr i8, ptr %record, i64 $id
  %mutex = getelementptr i8, ptr %record, i64 $mutex
  %wake = getelementptr i8, ptr %record, i64 $wake
  store ptr %pool, ptr %pool.at
  store i64 %id, ptr %id.at
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %wake, ptr null)
  %errno = call i32 @pthread_create(ptr %thread, ptr null, ptr @work, ptr %record)
  ret i32 %errno
}

; Ends the workers below `threads`, and waits for them. It returns false, and does nothing, if a loop has the pool.
define i1 @tw_pool_stop(ptr %pool, i64 %threads) nounwind {
entry:
  %was = atomicrmw xchg ptr %pool, i64 1 acquire
  %free = icmp eq i64 %was, 0
  br i1 %free, label %next, label %done
next:
  %last = phi i64 [0, %entry], [%id, %join], [%id, %clear]
  %id = add i64 %last, 1
  %more = icmp slt i64 %id, %threads
  br i1 %more, label %join, label %release
join:
  %record = call ptr @record(ptr %pool, i64 %id)
  %mutex = getelementptr i8, ptr %record, i64 $mutex
  %wake = getelementptr i8, ptr %record, i64 $wake
  %thread.at = getelementptr i8, ptr %record, i64 $thread
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 $QUIT, ptr %record release, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %wake)
  %thread = load ptr, ptr %thread.at
  %errno = call i32 @pthread_join(ptr %thread, ptr null)
  %joined = icmp eq i32 %errno, 0  ; Not so if this very worker is ending the process, from a signal's handler.
  br i1 %joined, label %clear, label %next
clear:
  call i32 @pthread_cond_destroy(ptr %wake)
  store atomic i64 $IDLE, ptr %record release, align 8
  br label %next
release:
  store atomic i64 0, ptr %pool release, align 8
  br label %done
done:
  ret i1 %free
}

define void @tw_parallel(ptr %pool, ptr %task, ptr %closure, i64 %count, i64 %most) nounwind {
entry:
  %threads = call i64 @llvm.smin.i64(i64 %count, i64 %most)
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %sized, label %done
sized:
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %acquire, label %alone
acquire:
  %was = atomicrmw xchg ptr %pool, i64 1 acquire
  %free = icmp eq i64 %was, 0
  br i1 %free, label %describe, label %alone
alone:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  br label %done
describe:
  %chunks = mul i64 %threads, $CHUNKS_PER_THREAD
  %share = udiv i64 %count, %chunks
  %chunk = call i64 @llvm.smax.i64(i64 %share, i64 1)
  %task.at = getelementptr i8, ptr %pool, i64 $task
  %closure.at = getelementptr i8, ptr %pool, i64 $closure
  %threads.at = getelementptr i8, ptr %pool, i64 $threads
  %chunk.at = getelementptr i8, ptr %pool, i64 $chunk
  store ptr %task, ptr %task.at
  store ptr %closure, ptr %closure.at
  store i64 %threads, ptr %threads.at
  store i64 %chunk, ptr %chunk.at
  br label %deal
deal:
  %dealt = phi i64 [0, %describe], [%dealt.next, %deal]
  %begin = phi i64 [0, %describe], [%end, %deal]
  %dealt.next = add i64 %dealt, 1
  %scaled = mul i64 %count, %dealt.next
  %end = udiv i64 %scaled, %threads
  %hand = call ptr @record(ptr %pool, i64 %dealt)
  %next.at = getelementptr i8, ptr %hand, i64 $next
  %end.at = getelementptr i8, ptr %hand, i64 $end
  store i64 %begin, ptr %next.at
  store i64 %end, ptr %end.at
  %deal.more = icmp slt i64 %dealt.next, %threads
  br i1 %deal.more, label %deal, label %serve
serve:
  call void @serve_job(ptr %pool, i64 0)
  store atomic i64 0, ptr %pool release, align 8
  br label %done
done:
  ret void
}
""")


def emit_pool(target: Target) -> str:
    declaration, call = _PAUSE.get(family(target.triple), ("", ""))
    return _SOURCE.substitute(_CONSTANTS, declare_pause=declaration, pause=call)
