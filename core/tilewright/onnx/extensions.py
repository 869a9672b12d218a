"""The converters that plugins add."""

from collections.abc import Callable

from tilewright.dispatch import plugins, registry
from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.onnx.functions import EXPANDED
from tilewright.onnx.node import CONVERTERS, Converter, Node


def converter(op_type: str, domain: str = "") -> Callable[[Converter], registry.PluginConverter]:
    """Mark a function that takes a `Node` and gives its output, or a tuple of them, for `registry.add_converters`."""
    if not isinstance(op_type, str) or not isinstance(domain, str):
        raise Error("converter takes the names of an operator and a domain, as in @converter('Mix', 'com.example')")
    name = op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"
    if name in CONVERTERS or name in EXPANDED:
        raise Error(f"ONNX operator '{name}' is built in, so a plugin cannot convert it")
    return lambda function: registry.PluginConverter(name, function)


def is_added(name: str) -> bool:
    return name in plugins.installed().converters


def convert_added(name: str, node: Node, opset: int | None) -> tuple[Tensor, ...]:
    """`opset` is the version of the node's domain. Whatever goes wrong in a plugin's code is laid at its door."""
    if opset is None:
        raise Error("the model names no version of its domain; add that to the model's opset_import")
    installed = plugins.installed()
    node.opset = opset
    owner = f"the converter of plugin '{installed.plugin_of['ONNX operator', name]}'"
    try:
        made = installed.converters[name].convert(node)
    except Error:
        raise
    except Exception as problem:
        raise Error(f"{owner} failed ({type(problem).__name__}: {problem}); tell its authors") from problem
    results = tuple(made) if isinstance(made, tuple | list) else (made,)
    if not all(isinstance(result, Tensor) for result in results):
        raise Error(f"{owner} must give a tensor or a tuple of them, not {made!r}")
    return results
