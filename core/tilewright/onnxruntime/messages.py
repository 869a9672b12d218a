"""Reads the fields of an ONNX file by their numbers in onnx.proto, with neither the onnx package nor protobuf."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tilewright.protobuf import Field, Read, fields, reading_ahead


class Model:
    IR_VERSION = 1
    PRODUCER_NAME = 2
    DOMAIN = 4
    MODEL_VERSION = 5
    DOC_STRING = 6
    GRAPH = 7
    OPSET_IMPORT = 8
    METADATA_PROPS = 14
    OPSET_VERSION = 2
    """This one is of an entry of `OPSET_IMPORT`."""


class Graph:
    NODE = 1
    NAME = 2
    INITIALIZER = 5
    DOC_STRING = 10
    INPUT = 11
    OUTPUT = 12


SUBGRAPH_PATH = (Graph.NODE, 5, 6)
"""The fields that lead from a graph to those in it: a node, its attribute, and the attribute's graph."""


class Tensor:
    DIMS = 1
    DATA_TYPE = 2
    NAME = 8
    EXTERNAL_DATA = 13
    DATA_LOCATION = 14


class ValueInfo:
    NAME = 1
    TYPE = 2


class Type:
    """The fields of a type, and of the messages in one."""

    TENSOR = 1
    SEQUENCE = 4
    OPTIONAL = 9
    ELEMENT = 1
    SHAPE = 2
    DIM = 1
    DIM_VALUE = 1
    DIM_PARAM = 2
    DENOTATION = 3


class Entry:
    KEY = 1
    VALUE = 2


class Message:
    """A message whose fields are read when asked for. A malformed one raises `ValueError`."""

    def __init__(self, read: Read, span: range) -> None:
        self._read = read
        self.fields = [*fields(read, span)]
        self._by_number: dict[int, list[Field]] = defaultdict(list)
        for field in self.fields:
            self._by_number[field.number].append(field)

    @staticmethod
    def of_file(read: Read, size: int) -> Message:
        return Message(reading_ahead(read), range(size))

    def has(self, number: int) -> bool:
        return bool(self._by_number[number])

    def integer(self, number: int) -> int | None:
        value = self._by_number[number][-1].integer if self.has(number) else None
        return value if value is None or value < 2**63 else value - 2**64

    def text(self, number: int) -> str:
        span = self._by_number[number][-1].payload if self.has(number) else None
        return self.bytes_at(span).decode(errors="replace") if span else ""

    def child(self, number: int) -> Message:
        """Return the message in a field. It is empty if the field is absent."""
        return self.inside(self._by_number[number][-1]) if self.has(number) else Message(self._read, range(0))

    def children(self, number: int) -> Iterator[Message]:
        return map(self.inside, self._by_number[number])

    def entries(self, number: int) -> dict[str, str]:
        return {entry.text(Entry.KEY): entry.text(Entry.VALUE) for entry in self.children(number)}

    def inside(self, field: Field) -> Message:
        return Message(self._read, field.payload or range(0))

    def bytes_at(self, span: range) -> bytes:
        return bytes(self._read(span.start, len(span)))
