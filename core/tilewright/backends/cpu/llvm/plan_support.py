"""The LLVM functions that every compiled Plan may call. Each takes the run's frame, as in `runtime/abi.py`."""

import string

from tilewright.runtime.abi import BufferRecord, Context, RunOutcome
from tilewright.runtime.plan import SIZE_LIMIT
from tilewright.runtime.spares import MOST_HEADROOM

CONTINUE = -3
"""What a block returns once it has stored the next one in `Context.RESUME`."""
_PAUSE_NANOSECONDS = 50_000_000
"""How long a loop runs before Python gets a chance to handle Ctrl-C."""

_ENTRY = """
define i64 @"$entry"(ptr %frame) nounwind {
entry:
  %resume.at = getelementptr i64, ptr %frame, i64 $RESUME
  %resume = load ptr, ptr %resume.at
  %is_new = icmp eq ptr %resume, null
  br i1 %is_new, label %start, label %next
start:
  store ptr @block0, ptr %resume.at
  store i64 0, ptr %frame
  %used.at = getelementptr i64, ptr %frame, i64 $USED_BYTES
  %pause.at = getelementptr i64, ptr %frame, i64 $PAUSE_AT
  %overflowed.at = getelementptr i64, ptr %frame, i64 $OVERFLOWED
  store i64 0, ptr %used.at
  store i64 0, ptr %pause.at
  store i64 0, ptr %overflowed.at
  br label %clear
clear:
  %record = phi i64 [$arena_record, %start], [%next.record, %clear]
  %slot = add i64 %record, $NEEDED
  %needed.at = getelementptr i64, ptr %frame, i64 %slot
  store i64 0, ptr %needed.at
  %next.record = add i64 %record, $RECORD_SLOTS
  %has_more = icmp ult i64 %next.record, $records_end
  br i1 %has_more, label %clear, label %next
next:
  %block = load ptr, ptr %resume.at
  %outcome = call i64 %block(ptr %frame)
  %goes_on = icmp eq i64 %outcome, $CONTINUE
  br i1 %goes_on, label %next, label %done
done:
  ret i64 %outcome
}
"""

_CHECKED_ARITHMETIC = """
declare {i64, i1} @llvm.sOP.with.overflow.i64(i64, i64)

define internal i64 @checked_OP(ptr %frame, i64 %a, i64 %b) nounwind {
entry:
  %pair = call {i64, i1} @llvm.sOP.with.overflow.i64(i64 %a, i64 %b)
  %result = extractvalue {i64, i1} %pair, 0
  %overflows = extractvalue {i64, i1} %pair, 1
  br i1 %overflows, label %note, label %done
note:
  %overflowed.at = getelementptr i64, ptr %frame, i64 $OVERFLOWED
  store i64 1, ptr %overflowed.at
  br label %done
done:
  ret i64 %result
}
"""

_FUNCTIONS = {
    "checked_add": _CHECKED_ARITHMETIC.replace("OP", "add"),
    "checked_mul": _CHECKED_ARITHMETIC.replace("OP", "mul"),
    # Returns whether a buffer has room for `bytes`. If not, the frame asks for it, as `spares.room_to_grow` would.
    "has_room": """
define internal i1 @has_room(ptr %frame, i64 %record, i64 %bytes, i64 %kept) nounwind {
entry:
  %at = getelementptr i64, ptr %frame, i64 %record
  %capacity.at = getelementptr i64, ptr %at, i64 $CAPACITY
  %needed.at = getelementptr i64, ptr %at, i64 $NEEDED
  %data = load ptr, ptr %at
  %capacity = load i64, ptr %capacity.at
  %needed = load i64, ptr %needed.at
  %is_absent = icmp eq ptr %data, null
  %is_short = icmp ult i64 %capacity, %bytes
  %must_ask = or i1 %is_absent, %is_short
  br i1 %must_ask, label %ask, label %count
count:
  %is_more = icmp ugt i64 %bytes, %needed
  br i1 %is_more, label %note, label %yes
note:
  store i64 %bytes, ptr %needed.at
  %used.at = getelementptr i64, ptr %frame, i64 $USED_BYTES
  %used = load i64, ptr %used.at
  %growth = sub i64 %bytes, %needed
  %total = add i64 %used, %growth
  store i64 %total, ptr %used.at
  br label %yes
yes:
  ret i1 true
ask:
  %is_huge = icmp ugt i64 %bytes, $SIZE_LIMIT
  %least = select i1 %is_huge, i64 $SIZE_LIMIT, i64 %bytes
  %half = lshr i64 %least, 1
  %is_much = icmp ugt i64 %half, $MOST_HEADROOM
  %headroom = select i1 %is_much, i64 $MOST_HEADROOM, i64 %half
  %ample = add i64 %least, %headroom
  %is_growing = icmp ne i64 %needed, 0
  %wanted = select i1 %is_growing, i64 %ample, i64 %least
  %record.at = getelementptr i64, ptr %frame, i64 $WANTED_RECORD
  %wanted.at = getelementptr i64, ptr %frame, i64 $WANTED_BYTES
  %kept.at = getelementptr i64, ptr %frame, i64 $KEPT_BYTES
  store i64 %record, ptr %record.at
  store i64 %wanted, ptr %wanted.at
  store i64 %kept, ptr %kept.at
  ret i1 false
}
""",
    # Copies 32 bytes at a time, and then single bytes. An emulator's program has no `memcpy`.
    "copy_bytes": """
define internal void @copy_bytes(ptr %frame, ptr %to, ptr %from, i64 %bytes) nounwind "no-builtins" {
entry:
  %whole = and i64 %bytes, -32
  br label %test.wide
test.wide:
  %n = phi i64 [0, %entry], [%n.next, %wide]
  %has_wide = icmp ult i64 %n, %whole
  br i1 %has_wide, label %wide, label %test.rest
wide:
  %wide.from = getelementptr i8, ptr %from, i64 %n
  %wide.to = getelementptr i8, ptr %to, i64 %n
  %words = load <4 x i64>, ptr %wide.from, align 1
  store <4 x i64> %words, ptr %wide.to, align 1
  %n.next = add i64 %n, 32
  br label %test.wide
test.rest:
  %k = phi i64 [%whole, %test.wide], [%k.next, %rest]
  %has_rest = icmp ult i64 %k, %bytes
  br i1 %has_rest, label %rest, label %done
rest:
  %rest.from = getelementptr i8, ptr %from, i64 %k
  %rest.to = getelementptr i8, ptr %to, i64 %k
  %byte = load i8, ptr %rest.from
  store i8 %byte, ptr %rest.to
  %k.next = add i64 %k, 1
  br label %test.rest
done:
  ret void
}
""",
    "now": """
define internal i64 @now(ptr %frame) nounwind {
  %time = alloca [2 x $long], align 8
  %clock.at = getelementptr i64, ptr %frame, i64 $CLOCK
  %id.at = getelementptr i64, ptr %frame, i64 $CLOCK_ID
  %clock = load ptr, ptr %clock.at
  %id = load i32, ptr %id.at
  call i32 %clock(i32 %id, ptr %time)
  %fraction.at = getelementptr $long, ptr %time, i64 1
  %seconds = load $long, ptr %time
  %fraction = load $long, ptr %fraction.at
  %wide.seconds = $widen $long %seconds to i64
  %wide.fraction = $widen $long %fraction to i64
  %whole = mul i64 %wide.seconds, 1000000000
  %nanoseconds = add i64 %whole, %wide.fraction
  ret i64 %nanoseconds
}
""",
    # Adds the time since the last call to the totals that start at `slot`, unless that is 0.
    "note_time": """
define internal void @note_time(ptr %frame, i64 %slot) nounwind {
entry:
  %times.at = getelementptr i64, ptr %frame, i64 $TIMES
  %times = load ptr, ptr %times.at
  %is_wanted = icmp ne ptr %times, null
  br i1 %is_wanted, label %note, label %done
note:
  %now = call i64 @now(ptr %frame)
  %before = load i64, ptr %times
  store i64 %now, ptr %times
  %is_launch = icmp ne i64 %slot, 0
  br i1 %is_launch, label %add, label %done
add:
  %total.at = getelementptr i64, ptr %times, i64 %slot
  %calls.at = getelementptr i64, ptr %total.at, i64 1
  %total = load i64, ptr %total.at
  %calls = load i64, ptr %calls.at
  %spent = sub i64 %now, %before
  %new.total = add i64 %total, %spent
  %new.calls = add i64 %calls, 1
  store i64 %new.total, ptr %total.at
  store i64 %new.calls, ptr %calls.at
  br label %done
done:
  ret void
}
""",
    # Returns the outcome of the block that ends an iteration.
    "pause_or_continue": """
define internal i64 @pause_or_continue(ptr %frame) nounwind {
entry:
  %clock.at = getelementptr i64, ptr %frame, i64 $CLOCK
  %clock = load ptr, ptr %clock.at
  %has_clock = icmp ne ptr %clock, null
  br i1 %has_clock, label %look, label %go
look:
  %now = call i64 @now(ptr %frame)
  %pause.at = getelementptr i64, ptr %frame, i64 $PAUSE_AT
  %deadline = load i64, ptr %pause.at
  %is_due = icmp sge i64 %now, %deadline
  br i1 %is_due, label %renew, label %go
renew:
  %next = add i64 %now, $PAUSE_NANOSECONDS
  store i64 %next, ptr %pause.at
  %is_first = icmp eq i64 %deadline, 0
  %outcome = select i1 %is_first, i64 $CONTINUE, i64 $PAUSED
  ret i64 %outcome
go:
  ret i64 $CONTINUE
}
""",
}
_CONSTANTS = {
    **{member.name: int(member) for members in (Context, BufferRecord, RunOutcome) for member in members},
    "CONTINUE": CONTINUE,
    "MOST_HEADROOM": MOST_HEADROOM,
    "PAUSE_NANOSECONDS": _PAUSE_NANOSECONDS,
    "RECORD_SLOTS": len(BufferRecord),
    "SIZE_LIMIT": SIZE_LIMIT,
}


def emit_support(called: set[str], *, is_32_bit: bool) -> list[str]:
    """Return the definitions of the functions with these names, and of those that they call."""
    if called & {"note_time", "pause_or_continue"}:
        called = called | {"now"}
    types = {"long": "i32", "widen": "sext"} if is_32_bit else {"long": "i64", "widen": "bitcast"}
    return [string.Template(_FUNCTIONS[name]).substitute(_CONSTANTS | types) for name in sorted(called)]


def emit_dispatcher(entry: str, arena_record: int, records_end: int) -> str:
    """Return the function `entry`, which starts or resumes a run, and calls its blocks until one has news."""
    return string.Template(_ENTRY).substitute(
        _CONSTANTS, entry=entry, arena_record=arena_record, records_end=records_end
    )
