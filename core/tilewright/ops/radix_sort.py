"""A stable radix sort inside a serial block. It takes the bytes of integer keys from the lowest to the highest."""

from collections.abc import Callable, Sequence

from tilewright.ir.dtype import DType
from tilewright.ir.expr import Expr, bitwise, const, equal, where
from tilewright.ir.index import Index, Size
from tilewright.ir.serial import Steps

Key = Callable[[Expr | Index], Expr]
"""A function that gives the integer key of a position."""
_DIGITS = 256


class RadixSort:
    """Sorts `length` positions in each of some rows. `is_used` is 1, or 0 in a run that needs no room for that."""

    def __init__(self, s: Steps, rows: Sequence[Size], length: Size, is_used: Index) -> None:
        self._s = s
        self._length = length
        self._orders = s.filled([*rows, 2, length * is_used], 0, "orders")
        """Each pass reads one of the two orders of a row, and writes the other."""
        self._places = s.filled([*rows, _DIGITS * is_used], 0, "places")
        """Where the next position with each digit goes."""

    def __call__(self, row: tuple[Index, ...], key: Key) -> Callable[[Index], Expr]:
        """Write the steps that sort a row, which must not be empty. Returns the position at each place in the order."""
        s = self._s
        first = key(const(0, DType.INT64))
        differences = s.scalar(0, "differences")
        with s.loop(self._length) as i:
            self._orders[*row, 0, i] = i
        with s.loop(self._length) as i:
            differences.value |= bitwise("xor", key(i), first).astype(DType.INT64)
        current = s.scalar(0, "current")
        with s.loop(first.dtype.bytes, "byte") as byte, s.when(~equal(_byte_of(differences.value, byte), 0)):
            sign_bit = where(byte < first.dtype.bytes - first.dtype.is_signed, const(0, DType.INT64), _DIGITS // 2)
            self._one_pass(row, current.value, lambda at: bitwise("xor", _byte_of(key(at), byte), sign_bit))
            current.value = 1 - current.value
        return lambda place: self._orders[*row, current.value, place]

    def _one_pass(self, row: tuple[Index, ...], current: Expr, digit_at: Key) -> None:
        s = self._s
        places = self._places
        with s.loop(_DIGITS) as i:
            places[*row, i] = 0
        with s.loop(self._length) as i:
            places[*row, digit_at(i)] += 1
        total = s.scalar(0, "total")
        with s.loop(_DIGITS) as i:
            count = s.scalar(places[*row, i], "count")
            places[*row, i] = total.value
            total.value += count.value
        with s.loop(self._length) as i:
            position = s.scalar(self._orders[*row, current, i], "position").value
            digit = s.scalar(digit_at(position), "digit").value
            place = s.scalar(places[*row, digit], "place").value
            self._orders[*row, 1 - current, place] = position
            places[*row, digit] = place + 1


def _byte_of(value: Expr, byte: Index) -> Expr:
    return bitwise("shr", value.astype(DType.INT64), (byte * 8).astype(DType.INT64)) & _DIGITS - 1
