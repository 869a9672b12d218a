"""The functions of an export that open and close its model, and the check of its file of weights."""

import numpy as np

from tilewright.backends.cpu.llvm.library import arenas
from tilewright.backends.cpu.llvm.library.support import Messages, with_support
from tilewright.runtime.weights import Weights
from tilewright.target import Target

# A model is {weights, threads, runs}.
_MODEL = """
declare ptr @fopen(ptr, ptr)
declare $size @fread(ptr, $size, $size, ptr)
declare i32 @fclose(ptr)
declare ptr @calloc($size, $size)

@open.models = global i64 0
@mode = private constant [3 x i8] c"rb\\00"

define internal i1 @are_intact(ptr %weights) nounwind {
entry:
  br label %test
test:
  %n = phi i64 [0, %entry], [%next, %add]
  %total = phi i64 [0, %entry], [%sum, %add]
  %is_done = icmp eq i64 %n, $WORDS
  br i1 %is_done, label %done, label %add
add:
  %at = getelementptr i64, ptr %weights, i64 %n
  %word = load i64, ptr %at
  %high = lshr i64 %word, 29
  %folded = xor i64 %word, %high
  %next = add i64 %n, 1
  %odd = add i64 %n, %next
  %term = mul i64 %folded, %odd
  %sum = add i64 %total, %term
  br label %test
done:
  %is_same = icmp eq i64 %total, $CHECKSUM
  ret i1 %is_same
}

define i32 @${name}_open(ptr %path, i32 %threads, ptr %result) nounwind {
entry:
  %no_result = icmp eq ptr %result, null
  br i1 %no_result, label %bad_argument, label %arguments
arguments:
  store ptr null, ptr %result
  %no_path = icmp eq ptr %path, null
  %others = sub i32 %threads, 1
  %bad_threads = icmp uge i32 %others, $MAX_THREADS
  %is_bad = or i1 %no_path, %bad_threads
  br i1 %is_bad, label %bad_argument, label %processor
bad_argument:
  ret i32 $BAD_ARGUMENT
processor:
  %missing = call ptr @tw_missing()
  %suits = icmp eq ptr %missing, null
  br i1 %suits, label %open, label %wrong_processor
wrong_processor:
  ret i32 $WRONG_PROCESSOR
open:
  %file = call ptr @fopen(ptr %path, ptr @mode)
  %no_file = icmp eq ptr %file, null
  br i1 %no_file, label %no_weights, label %allocate
no_weights:
  ret i32 $NO_WEIGHTS
allocate:
  %weights = call ptr @tw_allocate(i64 $BYTES)
  %model = call ptr @calloc($size 3, $size 8)
  %no_room = icmp eq ptr %weights, null
  %no_model = icmp eq ptr %model, null
  %no_memory = or i1 %no_room, %no_model
  br i1 %no_memory, label %fail, label %read
read:
  %length = call $size @fread(ptr %weights, $size 1, $size $ONE_MORE, ptr %file)
  %is_whole = icmp eq $size %length, $BYTES
  br i1 %is_whole, label %verify, label %fail
verify:
  %is_intact = call i1 @are_intact(ptr %weights)
  br i1 %is_intact, label %done, label %fail
fail:
  %code = phi i32 [$NO_MEMORY, %allocate], [$BAD_WEIGHTS, %read], [$BAD_WEIGHTS, %verify]
  call i32 @fclose(ptr %file)
  call void @free(ptr %weights)
  call void @free(ptr %model)
  ret i32 %code
done:
  call i32 @fclose(ptr %file)
  store ptr %weights, ptr %model
  %count = zext i32 %threads to i64
  %count.at = getelementptr i64, ptr %model, i64 1
  store i64 %count, ptr %count.at
  store ptr %model, ptr %result
  call i32 @lock(i64 $FOR_EVER)
  %models = load i64, ptr @open.models
  %more = add i64 %models, 1
  store i64 %more, ptr @open.models
  call void @unlock()
  ret i32 0
}

define void @${name}_close(ptr %model) nounwind {
entry:
  %is_null = icmp eq ptr %model, null
  br i1 %is_null, label %done, label %release
release:
  %weights = load ptr, ptr %model
  call void @discard(ptr %weights, i64 $BYTES)
  call void @free(ptr %model)
  %self = call i32 @lock(i64 $FOR_EVER)
  %models = load i64, ptr @open.models
  %fewer = sub i64 %models, 1
  store i64 %fewer, ptr @open.models
  %was_last = icmp eq i64 %fewer, 0
  br i1 %was_last, label %shut_down, label %unlock
shut_down:
  call void @shut_down(i32 %self)
  br label %unlock
unlock:
  call void @unlock()
  br label %done
done:
  ret void
}

define void @${name}_free(ptr %data) nounwind {
  call void @free(ptr %data)
  ret void
}
"""


def emit_model(name: str, weights: Weights, messages: Messages, target: Target) -> str:
    sizes = {"BYTES": weights.size, "ONE_MORE": weights.size + 1, "WORDS": weights.size // 8}
    constants = sizes | arenas.CONSTANTS | {"CHECKSUM": _checksum(weights)}
    return with_support(arenas.SOURCE + _MODEL, name, messages, target, **constants)


def _checksum(weights: Weights) -> int:
    """Each 64-bit word, folded, times an odd number that depends on its place; so a change of any one word shows."""
    total = 0
    first = 0
    for array in weights.arrays:
        words = array.view("<u8")
        for start in range(0, words.size, 1 << 18):
            part = words[start : start + (1 << 18)]
            places = np.arange(first, first + part.size, dtype=np.uint64)
            total += int(((part ^ part >> 29) * (2 * places + 1)).sum())
            first += part.size
    return total % 2**64
