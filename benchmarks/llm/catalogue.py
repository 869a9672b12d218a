"""The models of the race, their files, and the tests that each takes."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Test:
    """Feeding `steps` pieces of `tokens` tokens each, to a context that holds `depth` tokens."""

    title: str
    depth: int
    tokens: int
    steps: int


PROMPT_128 = Test("Prompt of 128", 0, 128, 1)
PROMPT_512 = Test("Prompt of 512", 0, 512, 1)
DECODE_128 = Test("Decoding at 128", 128, 1, 16)
DECODE_2000 = Test("Decoding at 2,000", 2000, 1, 16)
TESTS = (PROMPT_128, PROMPT_512, DECODE_128, DECODE_2000)

KL_PROMPT = 128
KL_STEPS = 256
"""Quality is measured on the logits after a prompt, and after each of so many single tokens."""


@dataclass(frozen=True)
class Entry:
    """A model at one precision. `repository` is its name on the Hugging Face hub, and a seeded model has none."""

    title: str
    folder: str
    bits: int
    repository: str | None
    tests: tuple[Test, ...] = TESTS

    def gguf(self, root: Path) -> Path:
        return root / self.folder / f"Q{self.bits}_0.gguf"

    def genai(self, root: Path) -> Path:
        return root / self.folder / f"genai_int{self.bits}"

    def reference(self, root: Path) -> Path:
        """The tokens that the race feeds, and the logits that PyTorch gives for them in float32."""
        return root / self.folder / "reference.npz"


_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENTRIES = {
    "360M-4": Entry("SmolLM2-360M, 4 bits", "smol360M", 4, "HuggingFaceTB/SmolLM2-360M-Instruct"),
    "135M-4": Entry("SmolLM2-135M, 4 bits", "smol135M", 4, _SMALL),
    "135M-8": Entry("SmolLM2-135M, 8 bits", "smol135M", 8, _SMALL),
    "3B-4": Entry("Seeded Qwen 2 of 3B, 4 bits", "seeded3B", 4, None, (PROMPT_128, DECODE_128)),
}


def weight_bytes(path: Path) -> int:
    """Return the size of a GGUF, or of the ONNX file in a folder together with its weights."""
    files = path.glob("model.onnx*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)
