import json

import numpy as np
import pytest
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

from support import run_python

NAME = "Xenova/all-MiniLM-L6-v2"
TextEmbedding.add_custom_model(NAME, PoolingType.MEAN, normalization=True, sources=ModelSource(hf=NAME), dim=384)


@pytest.fixture
def embed(minilm, texts, tmp_path):
    def call():
        model = TextEmbedding(NAME, cache_dir=str(tmp_path), specific_model_path=str(minilm))
        return np.stack([*model.embed(texts, batch_size=2)])

    return call


def test_embeddings(on_both, embed):
    np.testing.assert_allclose(*on_both(embed, "model.onnx"), atol=1e-5)


def test_it_is_imported_after_the_patch_and_onnxruntime_is_not_installed(embed, minilm, texts, tmp_path):
    script = """
        import json, sys
        sys.modules["onnxruntime"] = None
        import tilewright as tw
        tw.patch_onnxruntime()
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType

        name, folder, cache, *texts = sys.argv[1:]
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
        model = TextEmbedding(name, cache_dir=cache, specific_model_path=folder)
        print(json.dumps([vector.tolist() for vector in model.embed(texts)]))
    """
    np.testing.assert_allclose(json.loads(run_python(script, NAME, minilm, tmp_path, *texts)), embed(), atol=1e-5)
