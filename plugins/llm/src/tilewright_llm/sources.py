"""Finds the file that a model starts from, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

import tilewright as tw
from tilewright_llm.formats.checkpoint import INDEX, SINGLE, shard_names
from tilewright_llm.formats.config import Config
from tilewright_llm.formats.gguf import split_names
from tilewright_llm.formats.onnx import GENAI_CONFIG
from tilewright_llm.formats.outline import errors_about, read_json

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w.-]*))?(/(?P<inner>.+)|:(?P<kind>\w+))?")
_PREFERRED_KINDS = ("Q4_K_M", "Q4_0", "Q8_0")
"""Which to take of a repository's GGUF files, if the user names none."""
_USUAL_ONNX = ("model.onnx", "decoder_model_merged.onnx")
"""What Optimum calls a decoder that takes a cache, now and in its older versions."""
_SETTINGS_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", GENAI_CONFIG, INDEX,
)  # fmt: skip


def locate(source: str | os.PathLike[str], *, shows_progress: bool) -> Path:
    """Return a GGUF file, an ONNX file, a `genai_config.json` or a checkpoint's `config.json`."""
    if not isinstance(source, str | os.PathLike):
        raise tw.Error(f"load takes a path or a Hugging Face name, got {type(source).__name__}")
    path = Path(source).expanduser()
    with errors_about(path):
        if path.is_dir():
            files = [str(file.relative_to(path)) for file in (*path.glob("*"), *path.glob("onnx/*"))]
            return path / _choose(files, "", None)
        if path.is_file():
            return path.with_name("config.json") if path.suffix == ".safetensors" else path
        name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
        if name is None or name["repo"].endswith((".gguf", ".onnx")):
            raise tw.Error("there is no such file or folder, and it is not a Hugging Face name such as OWNER/MODEL")
        return _from_local_snapshot(name) or _download(name, shows_progress)


def _choose(files: Collection[str], inner: str, kind: str | None) -> str:
    """Choose among some files' paths. `inner` is a file or a folder among them, and `kind` is such as Q4_0."""
    if inner in files:
        return str(PurePosixPath(inner).with_name("config.json")) if inner.endswith(".safetensors") else inner
    prefix = f"{inner.rstrip('/')}/" if inner else ""
    inside = {file.removeprefix(prefix) for file in files if file.startswith(prefix)}
    if kind is None:
        if GENAI_CONFIG in inside:
            return prefix + GENAI_CONFIG
        if "config.json" in inside and inside & {SINGLE, INDEX}:
            return f"{prefix}config.json"
        for name in (f"{folder}{name}" for name in _USUAL_ONNX for folder in ("", "onnx/")):
            if name in inside:
                return prefix + name
    models = sorted({split_names(file)[0] for file in inside if file.endswith((".gguf", ".onnx"))})
    models = [file for file in models if "mmproj" not in file]
    if len(models) == 1 and kind is None:
        return prefix + models[0]
    for wanted in [kind] if kind else _PREFERRED_KINDS:
        pattern = re.compile(rf"(?<![a-z0-9]){wanted}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
        if matches := [file for file in models if pattern.search(file)]:
            return prefix + matches[0]
    if models:
        problem = f"it has no GGUF file of the type {kind}" if kind else "it holds several models"
        raise tw.Error(f"{problem}; name one after a slash: {', '.join(prefix + file for file in models)}")
    if not inside and inner:
        raise tw.Error(f"the repository has no file or folder '{inner}'")
    advice = "; convert its PyTorch weights to safetensors" if any(file.endswith(".bin") for file in inside) else ""
    raise tw.Error(f"it holds no GGUF file, no ONNX file, and no config.json with {SINGLE}{advice}")


def _needed(files: Collection[str], chosen: str) -> list[str]:
    """The files to download for a model, in an order in which `_is_whole` shows that the last has come."""
    if chosen.endswith(".gguf"):
        return split_names(chosen)[::-1]
    path = PurePosixPath(chosen)
    weights = {GENAI_CONFIG: r".*\.onnx.*", "config.json": r"model(-\d+-of-\d+)?\.safetensors"}
    pattern = re.compile(weights.get(path.name, f"{re.escape(path.name)}.+"))

    def is_needed(file: PurePosixPath) -> bool:
        if file.name in _SETTINGS_FILES:
            return file.parent == path.parent or (path.suffix == ".onnx" and file.parent == path.parent.parent)
        return file.parent == path.parent and bool(pattern.fullmatch(file.name))

    others = [file for file in sorted(files) if file != chosen and is_needed(PurePosixPath(file))]
    if path.name == "config.json":
        return [chosen, *sorted(others, key=lambda file: file.endswith(".safetensors"))]
    return [*others, chosen]


def _from_local_snapshot(name: re.Match[str]) -> Path | None:
    """Find a model that is downloaded already. Importing huggingface_hub would take longer than the rest of a start."""
    repository = _hub_cache() / f"models--{name['repo'].replace('/', '--')}"
    revision = name["revision"] or "main"
    reference = repository / "refs" / revision
    snapshot = repository / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    files = [str(file.relative_to(snapshot)) for file in snapshot.rglob("*") if file.is_file()]
    try:
        chosen = snapshot / _choose(files, name["inner"] or "", name["kind"])
    except tw.Error:
        return None
    is_usual = name["inner"] or name["kind"] or chosen.suffix != ".onnx" or chosen.name in _USUAL_ONNX
    return chosen if is_usual and _is_whole(chosen) else None


def _is_whole(chosen: Path) -> bool:
    """Another program may have downloaded only some of the files."""
    folder = chosen.parent
    if chosen.suffix == ".gguf":
        return all((folder / part).is_file() for part in split_names(chosen.name))
    shards = set()
    if chosen.name == "config.json":
        shards = shard_names(read_json(folder / INDEX)) if (folder / INDEX).exists() else {SINGLE}
    has_tokenizer = any((place / "tokenizer.json").is_file() for place in (folder, folder.parent))
    return has_tokenizer and all((folder / shard).is_file() for shard in shards)


def _hub_cache() -> Path:
    """Where huggingface_hub keeps its downloads, by the variables that it documents."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(folder)).expanduser()


def _download(name: re.Match[str], shows_progress: bool) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    repo, revision = name["repo"], name["revision"]
    try:
        files = hub.list_repo_files(repo, revision=revision)
        chosen = _choose(files, name["inner"] or "", name["kind"])
        paths = {}
        with _progress_bars(shows_progress and sys.stderr.isatty()):
            for file in _needed(files, chosen):
                paths[file] = Path(str(hub.hf_hub_download(repo, file, revision=revision, cache_dir=_hub_cache())))
                if file == chosen and paths[file].name == "config.json":
                    Config(read_json(paths[file]))  # An unknown family is refused before its weights are downloaded.
    except tw.Error:
        raise
    except errors.GatedRepoError:
        raise tw.Error("it is gated; accept its licence on the Hugging Face hub, and run 'hf auth login'") from None
    except errors.RepositoryNotFoundError:
        raise tw.Error(
            "there is no such file or folder, and the Hugging Face hub has no public model of that name; "
            "for a private one, run 'hf auth login'"
        ) from None
    except Exception as problem:  # Each version of the library has its own HTTP client, with errors of its own.
        reason = " ".join(str(problem).split()) or type(problem).__name__
        raise tw.Error(f"there is no such file or folder, and downloading it failed: {reason}") from problem
    return paths[chosen]


@contextlib.contextmanager
def _progress_bars(are_wanted: bool) -> Iterator[None]:
    """Hide huggingface_hub's bars unless they are wanted. It has only a switch for the whole process."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if are_wanted or are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()
