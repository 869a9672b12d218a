"""Each family gives the logits of transformers and of llama.cpp, which peer_logits.py has stored."""

import itertools

import gguf
import ml_dtypes
import numpy as np
import pytest
from peer_logits import STORED
from seeded_models import CONFIGS, IDS, IN_GGUF, STOPS, logits_of, tensors, write_checkpoint, write_gguf

import tilewright_llm
from tilewright_llm.quantising import Quantiser
from tilewright_llm.weights import Weight

PEERS = dict(np.load(STORED))


def load(source, target="reference", **options):
    return tilewright_llm.load(source, target, threads=1, **options)


def assert_as_transformers(model, name, tolerance=2e-4):
    np.testing.assert_allclose(logits_of(model), PEERS[f"transformers.{name}"], atol=tolerance)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_checkpoint_gives_the_logits_of_transformers(name, tmp_path):
    assert_as_transformers(load(write_checkpoint(tmp_path, CONFIGS[name]), cache_dtype="float32"), name)


@pytest.mark.parametrize("name", IN_GGUF)
def test_a_gguf_file_gives_the_logits_of_transformers_and_of_llama_cpp(name, tmp_path):
    logits = logits_of(load(write_gguf(tmp_path / "model.gguf", CONFIGS[name]), cache_dtype="float32"))
    np.testing.assert_allclose(logits, PEERS[f"transformers.{name}"], atol=2e-4)
    np.testing.assert_allclose(logits[-2:], PEERS[f"llama.cpp.{name}"], atol=0.02)


@pytest.mark.parametrize(
    "name", [name if name == "gemma3_unusual" else pytest.param(name, marks=pytest.mark.long) for name in CONFIGS]
)
def test_compiled_code_gives_them_too(name, tmp_path):
    folder = write_checkpoint(tmp_path / "model", CONFIGS[name], dtype=ml_dtypes.bfloat16, shards=3)
    assert_as_transformers(load(folder, "cpu"), name, tolerance=0.02)


def test_long_rope_follows_the_length_through_a_rewind(tmp_path):
    context = load(write_checkpoint(tmp_path, CONFIGS["phi3"]), cache_dtype="float32").context()
    context.feed(IDS)
    context.rewind(10)
    np.testing.assert_allclose(context.feed(IDS[10:20]), PEERS["transformers.phi3"][STOPS.index(20)], atol=2e-4)


def test_a_gemma_that_also_takes_images_runs_on_text(tmp_path):
    config = CONFIGS["gemma3_unusual"]
    weights = {f"language_model.{name}": values for name, values in tensors(config).items()}
    weights["vision_tower.vision_model.post_layernorm.weight"] = np.ones(7)
    outer = {"model_type": "gemma3", "text_config": config, "vision_config": {}}
    folder = write_checkpoint(tmp_path, outer, weights, dtype=np.float16)
    assert_as_transformers(load(folder, cache_dtype="float32"), "gemma3_unusual")


def test_a_split_gguf_loads_from_any_part_or_from_its_folder(tmp_path):
    write_gguf(tmp_path / "model.gguf", CONFIGS["llama3"], split_max_tensors=15, small_first_shard=True)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) > 2
    for source in (parts[-1], tmp_path):
        assert_as_transformers(load(source, cache_dtype="float32"), "llama3")


def test_a_gguf_file_with_fused_projections_is_taken_apart(tmp_path):
    def fuse(writer):
        for name in [name for name in writer.tensors[0] if ".attn_q." in name]:
            parts = [writer.tensors[0].pop(name.replace("_q.", f"_{part}.")).tensor for part in "qkv"]
            writer.add_tensor(name.replace("_q.", "_qkv."), np.concatenate(parts))

    file = write_gguf(tmp_path / "model.gguf", CONFIGS["llama3"], edit=fuse)
    assert_as_transformers(load(file, cache_dtype="float32"), "llama3")


def random_blocks(rng, kind, shape):
    """Random bytes that decode to small numbers. The gguf package cannot quantise to the K types."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    data = rng.integers(0, 256, (shape[0] * shape[1] // elements, size), np.uint8)
    scales = {"Q2_K": [81, 83], "Q3_K": [109], "Q6_K": [209], "Q4_K": [1, 3], "Q5_K": [1, 3]}.get(kind.name, [1])
    data[:, scales] = {"Q2_K": 0x18, "Q3_K": 0x0C, "Q4_K": 0x08, "IQ4_NL": 0x10}.get(kind.name, 0x02)
    return data.reshape(shape[0], -1)


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.long)])
def test_every_type_is_read_as_the_gguf_package_reads_it(backend, tmp_path, rng):
    config = CONFIGS["llama"] | {"hidden_size": 256, "intermediate_size": 256}
    names = "Q6_K F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K IQ4_NL"
    kinds = itertools.cycle(gguf.GGMLQuantizationType[name] for name in names.split())
    decoded = {}

    def narrow(name, values):
        kind = next(kinds)
        is_ours = kind.name.endswith(("_K", "_NL"))
        data = random_blocks(rng, kind, values.shape) if is_ours else gguf.quantize(values, kind)
        decoded[name] = gguf.dequantize(data, kind)
        return data, kind

    mixed = write_gguf(tmp_path / "mixed.gguf", config, stored=narrow)
    wide = write_gguf(tmp_path / "wide.gguf", config, stored=lambda name, _: (decoded[name], None))
    want = logits_of(load(wide, cache_dtype="float32"))
    exact = logits_of(load(mixed, backend, cache_dtype="float32", activations="float32"))
    rounded = logits_of(load(mixed, backend, cache_dtype="float32"))
    assert relative_error(exact, want) < 1e-4
    assert 1e-4 < relative_error(rounded, want) < 0.1


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize(("bits", "least", "most"), [(8, 1e-3, 0.05), (4, 0.05, 0.5)])
def test_a_checkpoint_is_quantised_on_request(bits, least, most, tmp_path):
    model = load(write_checkpoint(tmp_path, CONFIGS["phi3"]), bits=bits)
    assert least < relative_error(logits_of(model), PEERS["transformers.phi3"]) < most


@pytest.mark.parametrize(("bits", "share"), [(4, 0.97), (8, 1.001)])
def test_quantising_loses_no_more_than_llama_cpp_does(bits, share, rng):
    values = rng.standard_t(5, (4200, 64)).astype(np.float32)  # It is more than one chunk.
    values[0] = 0
    data = values.view(np.uint8).reshape(-1)
    weight = Weight("w", values.shape, "f32", data.size, lambda start, stop: data[start:stop])
    quantised = Quantiser().quantised(weight, bits)
    kind = gguf.GGMLQuantizationType[f"Q{bits}_0"]
    ours = gguf.dequantize(quantised.read(0, quantised.size).reshape(len(values), -1), kind)
    theirs = gguf.dequantize(gguf.quantize(values, kind), kind)
    assert relative_error(ours, values) <= share * relative_error(theirs, values)
