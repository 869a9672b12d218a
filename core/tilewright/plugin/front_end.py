"""For a front end, which reads another kind of model into a graph."""

from tilewright.dispatch.front_end import FileWithSettings, FrontEnd, ModelFile, ReadOptions, Source, lazy_constant

__all__ = ["FileWithSettings", "FrontEnd", "ModelFile", "ReadOptions", "Source", "lazy_constant"]
