# Each target makes .venv, and installs what it needs there.
PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
MODELS ?= resnet18 resnet50 mobilenetv2 minilm vit
PLUGINS := cuda,opencl,arm_cpu,intel_graphics,mali,adreno
EXAMPLES := fpga,c99
# An environment for each processor, so that one's install overlaps another's tests. The longest are named first.
SIDE_BY_SIDE := PYTEST_XDIST_AUTO_NUM_WORKERS=1 $(BIN)/tox run-parallel --parallel-no-spinner

.PHONY: demo test test-full bench bench-families bench-published bench-tune bench-gpu bench-arm test-cuda bench-cuda checkers clean

demo: .venv/.tilewright
	$(BIN)/python examples/resnet18.py build/resnet18.onnx

# The tests import few of the modules that pip would byte-compile.
test test-full: export PIP_COMPILE = 0

test: .venv/.tox checkers
	$(SIDE_BY_SIDE) -e $(PLUGINS),package,$(EXAMPLES),types,lint
	$(BIN)/tox run -e core

test-full: .venv/.tox checkers
	$(BIN)/tox run -e lint,types,cuda-driver,oldest,$(EXAMPLES)
	$(BIN)/tox run -e package,core,$(PLUGINS) -- --full

bench: .venv/.tox
	$(BIN)/tox run -e models -- $(MODELS)
	$(BIN)/tox run -e race -- $(MODELS:%=models/%.onnx)
	$(BIN)/tox run -e open-sizes -- $(filter %minilm.onnx,$(MODELS:%=models/%.onnx))
	$(BIN)/tox run -e exports -- $(MODELS:%=models/%.onnx)

bench-families: .venv/.tox
	$(BIN)/tox run -e families,keras
	$(BIN)/tox run -e race -- models/families/*.onnx

bench-published: .venv/.tox
	$(BIN)/tox run -e published
	$(BIN)/tox run -e race -- models/published/distilbert_*.onnx
	$(BIN)/tox run -e race -- models/published/detr_*.onnx --seq 512
	$(BIN)/tox run -e generate -- models/published/gpt2_*.onnx

bench-tune: .venv/.tox
	$(BIN)/tox run -e models -- mobilenetv2 resnet50 minilm
	$(BIN)/tox run -e tuner -- models/mobilenetv2.onnx models/resnet50.onnx models/minilm.onnx

bench-gpu: .venv/.tox checkers
	$(BIN)/tox run -e gpu-traffic

bench-arm: .venv/.tox
	@command -v llvm-mca-19 >/dev/null || $(call INSTALL,llvm-19)
	$(BIN)/tox run -e arm-loops

# These two need an NVIDIA GPU.
test-cuda: .venv/.tox
	$(BIN)/tox run -e cuda-gpu

bench-cuda: .venv/.tox
	$(BIN)/tox run -e cuda-race

# The system's packages, which may ask for sudo: Oclgrind, Intel's offline GPU compiler, qemu, lld and compilers for ARM.
TOOLS := oclgrind ocloc qemu-aarch64 qemu-arm qemu-x86_64 ld.lld c++ aarch64-linux-gnu-gcc arm-linux-gnueabihf-gcc
PACKAGES := oclgrind intel-opencl-icd qemu-user lld g++ gcc-aarch64-linux-gnu libc6-dev-arm64-cross \
	gcc-arm-linux-gnueabihf libc6-dev-armhf-cross
INSTALL = { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq -y --no-install-recommends $(1); }

checkers:
	@(for tool in $(TOOLS); do command -v $$tool >/dev/null || exit 1; done) || $(call INSTALL,$(PACKAGES))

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
