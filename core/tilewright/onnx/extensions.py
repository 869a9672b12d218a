"""The converters beyond the standard ones: ours for ONNX Runtime's operators, and those that plugins add."""

from collections.abc import Callable

from tilewright.dispatch import plugins, registry
from tilewright.errors import Error
from tilewright.ir.tensor import Tensor
from tilewright.onnx.functions import EXPANDED
from tilewright.onnx.node import CONVERTERS, Node

_AddedConverter = Callable[[Node], Tensor | tuple[Tensor, ...]]


def converter(op_type: str, domain: str = "") -> Callable[[_AddedConverter], registry.PluginConverter]:
    """Mark a function that takes a `Node` and gives its output, or a tuple of them, for `registry.add_converters`."""
    if not isinstance(op_type, str) or not isinstance(domain, str):
        raise Error("converter takes the names of an operator and a domain, as in @converter('Mix', 'com.example')")
    name = op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"
    return lambda function: registry.PluginConverter(name, function)


def is_built_in(name: str) -> bool:
    """Whether the core converts this operator. A name that the standard lacks loads ONNX Runtime's operators."""
    if name in CONVERTERS or name in EXPANDED:
        return True
    import tilewright.onnx.microsoft  # noqa: F401

    return name in CONVERTERS


def is_added(name: str) -> bool:
    return name in plugins.installed().converters


def convert_added(name: str, node: Node) -> tuple[Tensor, ...]:
    """Convert a node by a plugin's converter. Whatever goes wrong in a plugin's code is laid at its door."""
    if not node.opset:
        raise Error("the model names no version of its domain; add that to the model's opset_import")
    installed = plugins.installed()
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
