# Each target makes .venv, and installs what it needs there.
PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
MODELS ?= resnet18 resnet50 mobilenetv2 minilm vit

.PHONY: demo test test-full bench bench-gpu test-cuda bench-cuda checkers clean

demo: .venv/.tilewright
	$(BIN)/python examples/resnet18.py build/resnet18.onnx

test: .venv/.tox checkers
	$(BIN)/tox run

test-full: .venv/.tox checkers
	$(BIN)/tox run -e lint,types,package,cuda-driver
	$(BIN)/tox run -e core,opencl,mali,intel_graphics,adreno,cuda -- --full

bench: .venv/.tox
	$(BIN)/tox run -e models -- $(MODELS)
	$(BIN)/tox run -e race -- $(MODELS:%=models/%.onnx)
	$(BIN)/tox run -e open-sizes -- $(filter %minilm.onnx,$(MODELS:%=models/%.onnx))

bench-gpu: .venv/.tox checkers
	$(BIN)/tox run -e gpu-traffic

# These two need an NVIDIA GPU.
test-cuda: .venv/.tox
	$(BIN)/tox run -e cuda-gpu

bench-cuda: .venv/.tox
	$(BIN)/tox run -e cuda-race

# Oclgrind, and Intel's offline GPU compiler. These two are the system's packages, and may ask for sudo.
checkers:
	@command -v oclgrind >/dev/null && command -v ocloc >/dev/null || \
		{ $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq -y --no-install-recommends oclgrind intel-opencl-icd; }

clean:
	rm -rf .venv .tox build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.tilewright: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.tox: | $(BIN)/python
	$(BIN)/python -m pip install --quiet "tox>=4.21"
	touch $@
