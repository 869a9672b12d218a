"""Cuts the weights out of a serialised model before protobuf sees it.

Parsing copies every byte, and the copy would then live beside the packed weights. Left in the file, each tensor is
read only when it is packed.
"""

from tilewright.dispatch.front_end import Source
from tilewright.protobuf import encode_field, fields, reading_ahead

_GRAPH = 7
_INITIALIZER = 5
_RAW_DATA = 9


def without_weights(source: Source) -> tuple[bytes, list[range | None]]:
    """The model without its initializers' raw data, and where the data of each one lies in the source.

    It raises `ValueError` if the model is malformed.
    """
    spans: list[range | None] = []
    read = reading_ahead(source.read)

    def copy(span: range, path: tuple[int, ...]) -> bytes:
        """Copy a message without the field at the end of `path`, which is a chain of nested field numbers."""
        parts = []
        for number, whole, payload, _ in fields(read, span):
            if number != path[0] or payload is None:
                parts.append(read(whole.start, len(whole)))
            elif path[1:]:
                spans.extend([None] if len(path) == 2 else [])
                parts.append(encode_field(number, copy(payload, path[1:])))
            else:
                spans[-1] = payload
        return b"".join(parts)

    return copy(range(source.size), (_GRAPH, _INITIALIZER, _RAW_DATA)), spans
