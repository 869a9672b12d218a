"""Finding a model's files, and refusing those that are damaged or of an unknown kind."""

import json
import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest
from seeded_models import CONFIGS, tensors, write_checkpoint, write_gguf

import tilewright as tw
import tilewright_llm
from tilewright_llm.sources import locate

LLAMA = CONFIGS["llama3"]


def refused(source, message, **options):
    with pytest.raises(tw.Error, match=message):
        tilewright_llm.load(source, "reference", **options)


@pytest.mark.parametrize("share", [0, 0.00002, 0.001, 0.01, 0.5, 0.999])
@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors", "config.json"])
def test_a_cut_file_is_named(tmp_path, name, share):
    write_checkpoint(tmp_path, LLAMA)
    write_gguf(tmp_path / "model.gguf", LLAMA)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(share * len(data))])
    refused(tmp_path / name, f"^{tmp_path / name}: .*(cut short|not a GGUF file)")


def test_a_damaged_gguf_header_gives_nothing_worse_than_an_error(tmp_path, rng):
    file = write_gguf(tmp_path / "model.gguf", LLAMA)
    data = file.read_bytes()[:8000]  # With no weights, none that passes is compiled.
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.integers(700 if rng.random() < 0.5 else len(data))] = rng.choice([0, 1, 9, 128, 255])
        file.write_bytes(damaged)
        refused(file, f"^{file}: ")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.add_string("general.architecture", "mamba"), "family 'mamba' is not supported; the families are"),
        (lambda w: w.add_expert_count(8), "'llama.expert_count' is 8"),
        (lambda w: w.add_float32("llama.attention.scale", 2), "'llama.attention.scale' is 2.0, and that setting"),
        (lambda w: w.add_block_count(3), "lacks the tensor 'blk.2.attn_norm.weight'"),
        (lambda w: w.add_block_count(1), "has the tensor 'blk.1.attn_k.bias', which no model"),
        (lambda w: w.add_block_count(2**31), "at most 1024 layers"),
        (lambda w: w.add_head_count_kv(4), r"has the shape \[32, 64\], but its settings need \[64, 64\]"),
        (
            lambda w: w.add_tensor("x", np.zeros((1, 66), np.uint8), raw_dtype=gguf.GGMLQuantizationType.IQ2_XXS),
            "tensor 'x' has the type IQ2_XXS, which is not one of F32",
        ),
    ],
)
def test_a_gguf_file_that_would_run_wrongly_is_refused(tmp_path, edit, message):
    refused(write_gguf(tmp_path / "model.gguf", LLAMA, edit=edit), message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "family 'mamba' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised by another tool"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope scaling 'dynamic'"),
        ({"hidden_act": "swish"}, "'hidden_act' is 'swish'"),
        ({"hidden_size": "64"}, "positive whole number"),
        ({"num_key_value_heads": 3}, "cannot share"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(tmp_path, settings, message):
    refused(write_checkpoint(tmp_path, LLAMA | settings, tensors(LLAMA)), message)


def test_a_missing_shard_and_an_unknown_type_are_named(tmp_path):
    refused(write_checkpoint(tmp_path / "a", LLAMA, dtype=np.int8), "has the type I8")
    (write_checkpoint(tmp_path / "b", LLAMA, shards=2) / "model-00002-of-00002.safetensors").unlink()
    refused(tmp_path / "b", "'model-00002-of-00002.safetensors' is not there")


def test_bad_arguments_are_refused(tmp_path):
    refused(tmp_path, "it holds no GGUF file")
    refused(tmp_path / "absent.gguf", "there is no such file or folder")
    refused(3, "takes a path or a Hugging Face name")
    file = write_gguf(tmp_path / "model.gguf", LLAMA)
    refused(file, "bits is for Hugging Face checkpoints", bits=4)
    refused(file, "bits must be 4 or 8", bits=3)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `remote` as the repository owner/model, and lists the files that are downloaded."""
    cache = tmp_path / "hub"
    remote = tmp_path / "remote"
    remote.mkdir()
    downloaded = []

    def download(repository, file, revision, cache_dir):
        root = cache_dir / "models--owner--model"
        path = root / "snapshots/abc" / file
        path.parent.mkdir(parents=True, exist_ok=True)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs/main").write_text("abc")
        downloaded.append(file)
        return shutil.copy(remote / file, path)

    def list_files(repository, revision):
        return [str(file.relative_to(remote)) for file in remote.rglob("*") if file.is_file()]

    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    return remote, downloaded


def test_a_name_downloads_only_what_is_needed_and_only_once(hub):
    remote, downloaded = hub
    needed = {file.name for file in write_checkpoint(remote, LLAMA, shards=2).iterdir()}
    (remote / "pytorch_model.bin").touch()
    config = locate("owner/model", shows_progress=False)
    assert locate("owner/model", shows_progress=False) == config
    assert sorted(downloaded) == sorted(needed)
    shard = config.with_name("model-00002-of-00002.safetensors")
    shard.unlink()
    assert locate("owner/model", shows_progress=False) == config
    assert shard.exists()


def test_an_unknown_family_is_refused_before_its_weights_are_downloaded(hub):
    remote, downloaded = hub
    (write_checkpoint(remote, LLAMA) / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    refused("owner/model", "^owner/model: its family 'mamba'")
    assert downloaded == ["config.json"]


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q4_0", ["m-Q4_0.gguf"]),
        (":F16", ["big/m-F16-00002-of-00002.gguf", "big/m-F16-00001-of-00002.gguf"]),
        ("/m-BF16.gguf", ["m-BF16.gguf"]),
        ("/onnx/model_q4.onnx", ["config.json", "onnx/model_q4.onnx_data", "onnx/model_q4.onnx"]),
    ],
)
def test_a_name_may_choose_among_the_files_of_a_repository(hub, suffix, files):
    remote, downloaded = hub
    for name in {"m-Q4_K_M.gguf", "m-Q4_0.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *files}:
        (remote / name).parent.mkdir(exist_ok=True)
        (remote / name).touch()
    assert str(locate(f"owner/model{suffix}", shows_progress=False)).endswith(files[-1])
    assert downloaded == files
    refused("owner/model:Q2_K", "no GGUF file of the type Q2_K; name one after a slash: .*m-Q4_0.gguf")
