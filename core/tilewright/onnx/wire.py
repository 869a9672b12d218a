"""Cuts the weights out of a serialised model before protobuf sees it.

Parsing copies every byte, and the copy would then live beside the packed weights. Left in the file, each tensor is
read only when it is packed.
"""

from collections.abc import Iterator

from tilewright.dispatch.front_end import Source

_GRAPH = 7
_INITIALIZER = 5
_RAW_DATA = 9
_VARINT = 0
_BYTES = 2
_FIXED_SIZES = {1: 8, 5: 4}
_READ_AHEAD = 1 << 14


def without_weights(source: Source) -> tuple[bytes, list[range | None]]:
    """The model without its initializers' raw data, and where the data of each one lies in the source.

    It raises `ValueError` if the model is malformed.
    """
    spans: list[range | None] = []
    source = _reading_ahead(source)

    def copy(span: range, path: tuple[int, ...]) -> bytes:
        """Copy a message without the field at the end of `path`, which is a chain of nested field numbers."""
        parts = []
        for number, whole, payload in _fields(source, span):
            if number != path[0] or payload is None:
                parts.append(source.read(whole.start, len(whole)))
            elif path[1:]:
                spans.extend([None] if len(path) == 2 else [])
                inner = copy(payload, path[1:])
                parts += [_encoded(number << 3 | _BYTES), _encoded(len(inner)), inner]
            else:
                spans[-1] = payload
        return b"".join(parts)

    return copy(range(source.size), (_GRAPH, _INITIALIZER, _RAW_DATA)), spans


def _reading_ahead(source: Source) -> Source:
    """Add a buffer to a source, for a caller that reads a few bytes at a time."""
    offset = 0
    window: bytes | memoryview = b""

    def read(start: int, length: int) -> bytes | memoryview:
        nonlocal offset, window
        if start < offset or start + length > offset + len(window):
            offset = start
            window = source.read(start, max(length, _READ_AHEAD))
        return window[start - offset : start - offset + length]

    return Source(source.size, read)


def _fields(source: Source, message: range) -> Iterator[tuple[int, range, range | None]]:
    """For each field of a message: its number, the range of its bytes, and that of its payload if it has a length."""
    start = message.start
    while start < message.stop:
        head = iter(enumerate(source.read(start, 20), start=start + 1))
        tag, end = _varint(head)
        payload = None
        if tag & 7 in _FIXED_SIZES:
            end += _FIXED_SIZES[tag & 7]
        elif tag & 7 in (_VARINT, _BYTES):
            value, end = _varint(head)
            if tag & 7 == _BYTES:
                payload = range(end, end + value)
                end = end + value
        else:
            raise ValueError("an unknown wire type")
        if end > message.stop or tag < 8:
            raise ValueError("an impossible field")
        yield tag >> 3, range(start, end), payload
        start = end


def _varint(head: Iterator[tuple[int, int]]) -> tuple[int, int]:
    """Decode the next variable-length integer. Return it, and the offset just past it."""
    value = 0
    for shift, (end, byte) in zip(range(0, 70, 7), head, strict=False):
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, end
    raise ValueError("a number that does not end")


def _encoded(value: int) -> bytes:
    """Encode a number as a variable-length integer."""
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
