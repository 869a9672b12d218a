"""Write the files of the race that a folder lacks. It needs the peers' packages, and the hub for a first download."""

import argparse
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from llm import seeded
from llm.catalogue import ENTRIES, KL_PROMPT, KL_STEPS, Entry

_TEXT = topics["specialnames"]
"""Several thousand tokens of English, which come with Python."""


def provide(path: Path, write: Callable[[Path], object]) -> Path:
    """Have `write` make a file or a folder, unless it is there. An interruption leaves nothing under its name."""
    if not path.exists():
        print(f"writing {path}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(Path(scratch, path.name))
            Path(scratch, path.name).rename(path)
    return path


def download(repository: str, folder: Path) -> None:
    import huggingface_hub

    huggingface_hub.snapshot_download(repository, local_dir=folder, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def write_gguf(checkpoint: Path, bits: int, path: Path) -> None:
    import llama_cpp

    from llm.converting import write_float16

    source = provide(checkpoint.with_name("F16.gguf"), functools.partial(write_float16, checkpoint))
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = {4: llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, 8: llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0}[bits]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), settings) != 0:
        sys.exit(f"llama.cpp could not quantise {source}")


def write_genai(checkpoint: Path, bits: int, folder: Path) -> None:
    """The output layer is pruned to the last token, as llama.cpp's and tilewright's are."""
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "--execution_provider", "cpu"]
    paths = ["--input", str(checkpoint), "--output", str(folder), "--cache_dir", str(folder.with_name("cache"))]
    options = ["--precision", f"int{bits}", "--extra_options", "prune_lm_head=true", "hf_token=false"]
    subprocess.run([*builder, *paths, *options], check=True)


def write_reference(checkpoint: Path, path: Path) -> None:
    import torch
    import transformers

    tokens = transformers.AutoTokenizer.from_pretrained(checkpoint)(_TEXT)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    with torch.inference_mode():
        logits = model(torch.tensor([tokens[: KL_PROMPT + KL_STEPS]])).logits[0, KL_PROMPT - 1 :]
    np.savez(path, tokens=np.array(tokens, np.int32), logits=logits.numpy())


def provide_files(entry: Entry, root: Path) -> None:
    if entry.repository is None:
        provide(entry.gguf(root), lambda path: seeded.write(path, seeded.Shape()))
        return
    checkpoint = provide(root / entry.folder / "hf", functools.partial(download, entry.repository))
    provide(entry.gguf(root), functools.partial(write_gguf, checkpoint, entry.bits))
    provide(entry.genai(root), functools.partial(write_genai, checkpoint, entry.bits))
    provide(entry.reference(root), functools.partial(write_reference, checkpoint))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(ENTRIES)}; by default, all")
    args = parser.parse_args()
    if unknown := set(args.models) - set(ENTRIES):
        parser.error(f"there is no model '{min(unknown)}'; choose from {', '.join(ENTRIES)}")
    for name in args.models or ENTRIES:
        provide_files(ENTRIES[name], args.folder.resolve())


if __name__ == "__main__":
    main()
