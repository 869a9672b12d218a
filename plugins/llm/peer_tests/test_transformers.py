"""Against transformers itself: the stored logits, and checkpoints and templates as it writes and reads them."""

import copy

import numpy as np
import pytest
import torch
import transformers
from peer_logits import STORED, of_transformers
from seeded_models import CONFIGS, IDS, STOPS, logits_of, write_checkpoint

import tilewright_llm


@pytest.mark.parametrize("name", CONFIGS)
def test_the_stored_logits_are_current_and_a_checkpoint_that_it_saves_gives_them(name, tmp_path):
    seeded = write_checkpoint(tmp_path / "seeded", CONFIGS[name])
    want = of_transformers(seeded)
    np.testing.assert_allclose(np.load(STORED)[f"transformers.{name}"], want, atol=1e-4)
    model = transformers.AutoModelForCausalLM.from_pretrained(seeded, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    ours = tilewright_llm.load(tmp_path / "saved", threads=2, cache_dtype="float32")
    np.testing.assert_allclose(logits_of(ours), want, atol=2e-4)


def test_a_gemma_that_also_takes_images_runs_as_it_is_saved(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=copy.deepcopy(CONFIGS["gemma3"]) | {"initializer_range": 0.15},
        vision_config=vision | {"image_size": 8, "patch_size": 2},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        want = model(torch.tensor(IDS[None])).logits[0, np.array(STOPS) - 1].numpy()
    ours = tilewright_llm.load(tmp_path, "reference", cache_dtype="float32")
    np.testing.assert_allclose(logits_of(ours), want, atol=2e-4)
