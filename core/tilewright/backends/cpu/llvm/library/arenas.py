"""The arenas that an export keeps between runs, by the policy of `runtime/spares.py`.

The models of a library share one list of idle arenas, which the library's lock guards. Each change to the list is a
single store, so a child that is forked at any moment finds it whole.
"""

from tilewright.runtime import spares

CONSTANTS = {
    "MOST_RUNS": spares.MOST_RUNS, "RUNS_PER_SECOND": spares.RUNS_PER_SECOND, "TIMED_BYTES": spares.TIMED_BYTES,
    # Offsets in an arena, whose first word is its size.
    "needed_at": 8, "next": 16, "memory": 64,
    "IN_THIS_RUN": -1,
}  # fmt: skip

SOURCE = """
declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sigfillset(ptr)
declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_post(ptr)
declare i32 @sem_timedwait(ptr, ptr)

@idle = global ptr null
@runs = global i64 0
@timer = global ptr null
; The process that has a timer to join, if any; and whether that timer has ended.
@timer.process = global i32 0
@timer.ended = global i1 false
@timer.stop = global [64 x i8] zeroinitializer, align 16

define internal void @free_arena(ptr %arena) nounwind {
entry:
  %is_null = icmp eq ptr %arena, null
  br i1 %is_null, label %done, label %free
free:
  %room = load i64, ptr %arena
  call void @discard(ptr %arena, i64 %room)
  br label %done
done:
  ret void
}

; Takes the best arena for `bytes` off the list. It is the largest if all are too small, and null if there is none.
define internal ptr @take(i64 %bytes) nounwind {
entry:
  %twice = shl i64 %bytes, 1
  call i32 @lock(i64 $FOR_EVER)
  br label %test
test:
  %link = phi ptr [@idle, %entry], [%next.at, %weigh]
  %best = phi ptr [@idle, %entry], [%new.best, %weigh]
  %least = phi i64 [-1, %entry], [%new.least, %weigh]
  %arena = load ptr, ptr %link
  %is_end = icmp eq ptr %arena, null
  br i1 %is_end, label %chosen, label %weigh
weigh:
  %room = load i64, ptr %arena
  %is_short = icmp ult i64 %room, %bytes
  %is_ample = icmp ugt i64 %room, %twice
  %inverted = xor i64 %room, -1
  %waste = select i1 %is_ample, i64 %room, i64 0
  %misfit = select i1 %is_short, i64 %inverted, i64 %waste
  %is_better = icmp ult i64 %misfit, %least
  %new.best = select i1 %is_better, ptr %link, ptr %best
  %new.least = select i1 %is_better, i64 %misfit, i64 %least
  %next.at = getelementptr i8, ptr %arena, i64 $next
  br label %test
chosen:
  %taken = load ptr, ptr %best
  %is_none = icmp eq ptr %taken, null
  br i1 %is_none, label %done, label %unlink
unlink:
  %after.at = getelementptr i8, ptr %taken, i64 $next
  %after = load ptr, ptr %after.at
  store ptr %after, ptr %best
  br label %done
done:
  call void @unlock()
  ret ptr %taken
}

; Has an arena of `bytes` in a run's `slot`, and keeps the first `keep` of them. Returns its memory, or null.
define ptr @tw_reserve(ptr %slot, i64 %bytes, i64 %keep) nounwind {
entry:
  %spare.slot = alloca ptr
  %old = load ptr, ptr %slot
  %is_enough = call i1 @holds(ptr %old, i64 %bytes)
  br i1 %is_enough, label %ready, label %search
search:
  %spare = call ptr @take(i64 %bytes)
  %fits = call i1 @holds(ptr %spare, i64 %bytes)
  br i1 %fits, label %move, label %allocate
allocate:
  call void @free_arena(ptr %spare)
  store ptr null, ptr %spare.slot
  call ptr @tw_grow(ptr %spare.slot, i64 %bytes, i64 0)
  %made = load ptr, ptr %spare.slot
  %failed = icmp eq ptr %made, null
  br i1 %failed, label %none, label %move
move:
  %new = phi ptr [%spare, %search], [%made, %allocate]
  %to = getelementptr i8, ptr %new, i64 $memory
  %from = getelementptr i8, ptr %old, i64 $memory
  %kept = $narrow i64 %keep to $size
  call ptr @memcpy(ptr %to, ptr %from, $size %kept)
  call void @free_arena(ptr %old)
  store ptr %new, ptr %slot
  br label %ready
ready:
  %arena = load ptr, ptr %slot
  %room = load i64, ptr %arena
  %twice = shl i64 %bytes, 1
  %is_needed = icmp uge i64 %twice, %room
  br i1 %is_needed, label %mark, label %done
mark:
  %needed.at = getelementptr i8, ptr %arena, i64 $needed_at
  store i64 $IN_THIS_RUN, ptr %needed.at
  br label %done
done:
  %memory = getelementptr i8, ptr %arena, i64 $memory
  ret ptr %memory
none:
  ret ptr null
}

define internal i1 @holds(ptr %arena, i64 %bytes) nounwind {
entry:
  %is_null = icmp eq ptr %arena, null
  br i1 %is_null, label %no, label %measure
measure:
  %room = load i64, ptr %arena
  %is_enough = icmp uge i64 %room, %bytes
  ret i1 %is_enough
no:
  ret i1 false
}

; Lets some runs pass, and frees the arenas that are overdue. Returns whether the rest call for a timer.
define internal i1 @count(i64 %runs) nounwind {
entry:
  %before = load i64, ptr @runs
  %now = add i64 %before, %runs
  store i64 %now, ptr @runs
  br label %test
test:
  %link = phi ptr [@idle, %entry], [%link, %free], [%next.at, %keep]
  %total = phi i64 [0, %entry], [%total, %free], [%sum, %keep]
  %arena = load ptr, ptr %link
  %is_end = icmp eq ptr %arena, null
  br i1 %is_end, label %done, label %judge
judge:
  %next.at = getelementptr i8, ptr %arena, i64 $next
  %needed.at = getelementptr i8, ptr %arena, i64 $needed_at
  %mark = load i64, ptr %needed.at
  %is_fresh = icmp eq i64 %mark, $IN_THIS_RUN
  %needed = select i1 %is_fresh, i64 %now, i64 %mark
  store i64 %needed, ptr %needed.at
  %age = sub i64 %now, %needed
  %is_overdue = icmp uge i64 %age, $MOST_RUNS
  br i1 %is_overdue, label %free, label %keep
free:
  %after = load ptr, ptr %next.at
  store ptr %after, ptr %link
  call void @free_arena(ptr %arena)
  br label %test
keep:
  %room = load i64, ptr %arena
  %sum = add i64 %total, %room
  br label %test
done:
  %is_much = icmp uge i64 %total, $TIMED_BYTES
  ret i1 %is_much
}

; Ends a run, whose arena may be null.
define void @tw_give(ptr %arena) nounwind {
entry:
  %self = call i32 @lock(i64 $FOR_EVER)
  %is_null = icmp eq ptr %arena, null
  br i1 %is_null, label %count, label %push
push:
  %first = load ptr, ptr @idle
  %next.at = getelementptr i8, ptr %arena, i64 $next
  store ptr %first, ptr %next.at
  store atomic ptr %arena, ptr @idle release, align $POINTER_BYTES
  br label %count
count:
  %is_much = call i1 @count(i64 1)
  %owner = load i32, ptr @timer.process
  %is_absent = icmp ne i32 %owner, %self
  %has_ended = load i1, ptr @timer.ended
  %is_off = or i1 %is_absent, %has_ended
  %is_wanted = and i1 %is_much, %is_off
  br i1 %is_wanted, label %start, label %done
start:
  call void @stop_timer(i32 %self)
  call i32 @sem_init(ptr @timer.stop, i32 0, i32 0)
  store i1 false, ptr @timer.ended
  %errno = call i32 @pthread_create(ptr @timer, ptr null, ptr @count_seconds, ptr null)
  %is_started = icmp eq i32 %errno, 0
  %new.owner = select i1 %is_started, i32 %self, i32 0
  store i32 %new.owner, ptr @timer.process
  br label %done
done:
  call void @unlock()
  ret void
}

; The timer's thread. It takes no signals, and never waits for the lock, whose holder may be joining it.
define internal ptr @count_seconds(ptr %nothing) nounwind {
entry:
  %signals = alloca [128 x i8], align 16
  %deadline = alloca [2 x i64]
  call i32 @sigfillset(ptr %signals)
  call i32 @pthread_sigmask(i32 0, ptr %signals, ptr null)
  br label %wait
wait:
  call i32 @clock_gettime(i32 0, ptr %deadline)
  %second = load $size, ptr %deadline
  %next = add $size %second, 1
  store $size %next, ptr %deadline
  %result = call i32 @sem_timedwait(ptr @timer.stop, ptr %deadline)
  %is_stopped = icmp eq i32 %result, 0
  br i1 %is_stopped, label %done, label %try
try:
  %self = call i32 @lock(i64 1000)
  %is_busy = icmp eq i32 %self, 0
  br i1 %is_busy, label %wait, label %count
count:
  %is_much = call i1 @count(i64 $RUNS_PER_SECOND)
  %is_little = xor i1 %is_much, true
  store i1 %is_little, ptr @timer.ended
  call void @unlock()
  br i1 %is_much, label %wait, label %done
done:
  ret ptr null
}

define internal void @stop_timer(i32 %self) nounwind {
entry:
  %owner = load i32, ptr @timer.process
  store i32 0, ptr @timer.process
  %is_ours = icmp eq i32 %owner, %self
  br i1 %is_ours, label %join, label %done
join:
  call i32 @sem_post(ptr @timer.stop)
  %thread = load ptr, ptr @timer
  call i32 @pthread_join(ptr %thread, ptr null)
  br label %done
done:
  ret void
}

; Ends every thread and frees every idle arena. The caller has the lock.
define internal void @shut_down(i32 %self) nounwind {
  call void @stop_workers()
  call void @stop_timer(i32 %self)
  call i1 @count(i64 $MOST_RUNS)
  ret void
}
"""
