"""Writes the variants of MiniLM that hub repositories offer, with the tools of ONNX Runtime that make those."""

from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

from published import exporters
from published.catalogue.text import MINILM
from published.sources import REVISIONS


def _original() -> str:
    return str(hf_hub_download(MINILM.repository, MINILM.file, revision=REVISIONS[MINILM.repository]))


def _float16(path: Path) -> None:
    onnx.save(convert_float_to_float16(onnx.load(_original()), keep_io_types=True), path)


def _int4(path: Path) -> None:
    quantiser = MatMulNBitsQuantizer(onnx.load(_original()), block_size=32, is_symmetric=True)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def _normal_float4(path: Path) -> None:
    quantiser = MatMulBnb4Quantizer(onnx.load(_original()), MatMulBnb4Quantizer.NF4, block_size=64)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def _optimised(path: Path) -> None:
    """Optimum's level O3 fuses the layers of a transformer, apart from its embeddings, and approximates GELU."""
    fusions = FusionOptions("bert")
    fusions.enable_embed_layer_norm = False
    fusions.enable_gelu_approximation = True
    optimize_model(_original(), "bert", optimization_options=fusions, opt_level=2).save_model_to_file(str(path))


WRITERS = {"minilm_fp16": _float16, "minilm_q4": _int4, "minilm_bnb4": _normal_float4, "minilm_O3": _optimised}

if __name__ == "__main__":
    exporters.main("onnxruntime_tools", WRITERS)
