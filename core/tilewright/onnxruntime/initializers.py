"""Puts the values that a session's options supply in the place of a model's own initializers."""

from collections.abc import Iterator, Mapping

import xxhash

from tilewright.ir.tensor import Array
from tilewright.onnxruntime.element_types import code_of
from tilewright.onnxruntime.messages import SUBGRAPH_PATH, Entry, Graph, Message, Model, Tensor
from tilewright.protobuf import encode_field, encode_integer

_EXTERNAL = 1


def initializer_names(model: Message) -> set[str]:
    """List the initializers of the model's graph, and of all the graphs in that."""

    def names(graph: Message) -> Iterator[str]:
        yield from (tensor.text(Tensor.NAME) for tensor in graph.children(Graph.INITIALIZER))
        messages = [graph]
        for number in SUBGRAPH_PATH:
            messages = [child for message in messages for child in message.children(number)]
        for subgraph in messages:
            yield from names(subgraph)

    return set(names(model.child(Model.GRAPH)))


def with_initializers(model: Message, values: Mapping[str, Array]) -> tuple[bytes, dict[str, bytes]]:
    """Return a model in which these initializers are external, and the contents of their files by location.

    A location holds the digest of the contents, so other values make another model, with its own entry in the cache.
    As in ONNX Runtime, a name that the model lacks is ignored, so that one set of options can serve several models.
    """
    files: dict[str, bytes] = {}

    def external(name: str) -> bytes:
        data = values[name].tobytes()
        location = f"added-initializer-{xxhash.xxh3_128_hexdigest(data)}"
        files[location] = data
        entry = encode_field(Entry.KEY, b"location") + encode_field(Entry.VALUE, location.encode())
        return b"".join(
            [
                *(encode_integer(Tensor.DIMS, size) for size in values[name].shape),
                encode_integer(Tensor.DATA_TYPE, code_of(values[name].dtype)),
                encode_field(Tensor.NAME, name.encode()),
                encode_field(Tensor.EXTERNAL_DATA, entry),
                encode_integer(Tensor.DATA_LOCATION, _EXTERNAL),
            ]
        )

    def copy(message: Message, to_graph: tuple[int, ...]) -> bytes:
        """`to_graph` has the fields that lead from this message to a graph. It is empty if this is a graph."""
        path = to_graph or SUBGRAPH_PATH
        parts = []
        for field in message.fields:
            is_initializer = not to_graph and field.number == Graph.INITIALIZER
            if is_initializer and (name := message.inside(field).text(Tensor.NAME)) in values:
                parts.append(encode_field(field.number, external(name)))
            elif field.number == path[0]:
                parts.append(encode_field(field.number, copy(message.inside(field), path[1:])))
            else:
                parts.append(message.bytes_at(field.whole))
        return b"".join(parts)

    return copy(model, (Model.GRAPH,)), files
