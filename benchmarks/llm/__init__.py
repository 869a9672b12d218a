"""The race of quantised language models against llama.cpp and onnxruntime-genai, for docs/language-models.md.

The commands need `benchmarks/` on `PYTHONPATH`. `make bench-llm` installs what they need, and runs the second.

    python -m llm.models FOLDER [MODEL...]      writes the files that FOLDER lacks; run it with the peers' Python
    python -m llm.race FOLDER --peers PYTHON    runs that command, and then the race
"""

import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", ORTGENAI_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
