"""Writes checkpoints of the Hugging Face hub as Optimum exports them."""

from pathlib import Path

from optimum.exporters.onnx import main_export

from published import exporters
from published.catalogue.generation import SMOLLM2, T5, WHISPER
from published.catalogue.text import RERANKER
from published.sources import checkpoint


def _writer(repository: str, task: str, optimize: str | None = None) -> exporters.Writer:
    def write(path: Path) -> None:
        main_export(checkpoint(repository), path.parent, task, optimize=optimize, do_validation=False)

    return write


WRITERS = {
    "whisper": _writer(WHISPER, "automatic-speech-recognition-with-past"),
    "t5": _writer(T5, "text2text-generation-with-past"),
    "smollm2": _writer(SMOLLM2, "text-generation-with-past"),
    "reranker_O2": _writer(RERANKER, "text-classification", optimize="O2"),
}

if __name__ == "__main__":
    exporters.main("optimum", WRITERS)
