"""Walks the fields of a serialised protobuf message, without reading the payloads that the caller skips."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

Read = Callable[[int, int], bytes | memoryview]
"""Takes an offset and a length. It gives fewer bytes only at the end of the file."""

_VARINT = 0
_BYTES = 2
_FIXED_SIZES = {1: 8, 5: 4}
_READ_AHEAD = 1 << 14


class Field(NamedTuple):
    number: int
    whole: range
    """Where it lies in the file, with its tag."""
    payload: range | None
    """Where its contents lie, if it is a string or a message."""
    integer: int | None
    """Its value as an unsigned number, if it is a variable-length integer."""


def reading_ahead(read: Read) -> Read:
    """Add a buffer, for a caller that reads a few bytes at a time."""
    offset = 0
    window: bytes | memoryview = b""

    def read_buffered(start: int, length: int) -> bytes | memoryview:
        nonlocal offset, window
        if start < offset or start + length > offset + len(window):
            offset = start
            window = read(start, max(length, _READ_AHEAD))
        return window[start - offset : start - offset + length]

    return read_buffered


def fields(read: Read, message: range) -> Iterator[Field]:
    """List the fields of the message in this range of the file. It raises `ValueError` if that is malformed."""
    start = message.start
    while start < message.stop:
        head = iter(enumerate(read(start, 20), start=start + 1))
        tag, end = _varint(head)
        payload = None
        integer = None
        if tag & 7 in _FIXED_SIZES:
            end += _FIXED_SIZES[tag & 7]
        elif tag & 7 == _VARINT:
            integer, end = _varint(head)
        elif tag & 7 == _BYTES:
            length, end = _varint(head)
            payload = range(end, end + length)
            end += length
        else:
            raise ValueError("an unknown wire type")
        if end > message.stop or tag < 8:
            raise ValueError("an impossible field")
        yield Field(tag >> 3, range(start, end), payload, integer)
        start = end


def encode_field(number: int, payload: bytes) -> bytes:
    """Serialise a field that holds a string or a message."""
    return _encode_varint(number << 3 | _BYTES) + _encode_varint(len(payload)) + payload


def encode_integer(number: int, value: int) -> bytes:
    """Serialise a field that holds a number which is not negative."""
    return _encode_varint(number << 3 | _VARINT) + _encode_varint(value)


def _varint(head: Iterator[tuple[int, int]]) -> tuple[int, int]:
    """Decode the next variable-length integer. Return it, and the offset just past it."""
    value = 0
    for shift, (end, byte) in zip(range(0, 70, 7), head, strict=False):
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, end
    raise ValueError("a number that does not end")


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
