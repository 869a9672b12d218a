"""Registers a front end for each kind of source. They run only when the compile cache misses."""

import importlib
from collections.abc import Callable

import tilewright as tw
from tilewright.plugin.front_end import FrontEnd, ModelFile, ReadOptions

TILEWRIGHT_INTERFACE = 2


def _is_gguf(model: object) -> bool:
    return isinstance(model, ModelFile) and model.read(0, 4) == b"GGUF"


def _only_by_name(model: object) -> bool:
    return False


def _front_end(module: str, takes: str, accepts: Callable[[object], bool]) -> FrontEnd:
    def read(file: ModelFile, options: ReadOptions) -> object:
        return importlib.import_module(f"tilewright_llm.formats.{module}").read(file, options)

    return FrontEnd(name=f"llm.{module}", takes=takes, accepts=accepts, read=read)


@tw.hookimpl
def tilewright_register(registry: tw.Registry) -> None:
    registry.add_front_end(_front_end("gguf", "a GGUF file", _is_gguf))
    registry.add_front_end(_front_end("checkpoint", "a checkpoint from tilewright_llm.load", _only_by_name))
    registry.add_front_end(_front_end("onnx", "an ONNX folder from tilewright_llm.load", _only_by_name))
