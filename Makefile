# Each target makes .venv, and installs what it needs there.
PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
MODELS ?= resnet18 resnet50 mobilenetv2 minilm vit
PLUGINS := cuda,opencl,arm_cpu,intel_graphics,mali,adreno
EXAMPLES := fpga,c99
# An environment for each processor, so that one's install overlaps another's tests. The longest are named first.
SIDE_BY_SIDE := PYTEST_XDIST_AUTO_NUM_WORKERS=1 $(BIN)/tox run-parallel --parallel-no-spinner

.PHONY: demo test test-full published bench bench-families bench-published bench-llm bench-scaling bench-threads bench-tune bench-gpu bench-arm test-cuda bench-cuda checkers clean

demo: .venv/.tilewright
	$(BIN)/python examples/resnet18.py build/resnet18.onnx

# The tests import few of the modules that pip would byte-compile.
test test-full: export PIP_COMPILE = 0

test: .venv/.tox checkers
	$(SIDE_BY_SIDE) -e $(PLUGINS),llm,clients,package,$(EXAMPLES),types,lint
	$(BIN)/tox run -e core

test-full: .venv/.tox checkers
	$(BIN)/tox run -e lint,types,cuda-driver,oldest,clients,clients-full,llm-full,$(EXAMPLES)
	$(BIN)/tox run -e package,core,$(PLUGINS),llm -- --full

# With RECORD=1, each benchmark writes its table to docs/performance.md.
record = $(if $(RECORD),--record $(1))
RUN := $(BIN)/tox run -e
FILES = $(MODELS:%=models/%.onnx)
TEXT_FILES = $(filter %minilm.onnx,$(FILES))
NARROW_MODELS ?= minilm_int8 minilm_fp16 resnet50_int8 mobilenetv2_int8

# This one always writes its table, which is in docs/published.md.
published: .venv/.tox
	@command -v npm >/dev/null || $(call INSTALL,npm)
	$(RUN) published-pytorch,published-optimum,published-keras,published-fetch
	$(RUN) published -- --record published

bench: .venv/.tox
	$(RUN) models -- $(MODELS) $(NARROW_MODELS)
	$(RUN) race -- $(FILES) $(call record,race)
	$(RUN) race -- $(FILES) --threads 1 $(call record,race-one-thread)
	$(if $(TEXT_FILES),$(RUN) race -- $(TEXT_FILES) --sizes 1x7 1x384 8x128 $(call record,race-sizes))
	$(if $(NARROW_MODELS),$(RUN) race -- $(NARROW_MODELS:%=models/%.onnx) $(call record,race-narrow))
	$(RUN) race -- $(FILES) --precision int8 --tolerance 0.06 $(call record,race-int8)
	$(RUN) int8-quality -- $(call record,int8-quality)
	$(RUN) open-sizes -- $(TEXT_FILES) $(call record,open-sizes)
	$(RUN) exports -- $(FILES) $(call record,exports)
	$(RUN) kernel-library -- $(call record,kernel-library)
	$(RUN) run-costs -- $(call record,run-costs)
	$(RUN) operator-sweep -- $(call record,operator-sweep)
	$(RUN) state -- $(call record,state)
	$(RUN) fine-tunes -- $(FILES) $(call record,fine-tunes)
	$(RUN) import-time -- $(call record,import-time)

bench-families: .venv/.tox
	$(RUN) families,keras
	$(RUN) race -- $$(ls models/families/*.onnx | grep -v /tf_) $(call record,race-families)
	$(RUN) race -- models/families/tf_*.onnx $(call record,race-keras)

EXPORTS := models/published/exports
bench-published: .venv/.tox
	$(RUN) published-pytorch -- $(foreach model,distilbert gpt2 detr,$(model)_script $(model)_dynamo)
	$(RUN) race -- $(EXPORTS)/distilbert_*/*.onnx $(call record,race-distilbert)
	$(RUN) race -- $(EXPORTS)/detr_*/*.onnx --seq 512 $(call record,race-detr)
	$(RUN) generate -- $(EXPORTS)/gpt2_*/*.onnx $(call record,generate)

# The first time, this builds llama.cpp for this processor, which takes about ten minutes on two cores.
bench-llm: .venv/.tox
	@command -v c++ >/dev/null || $(call INSTALL,g++)
	$(RUN) llm-peers
	$(RUN) llm-race -- $(call record,llm)

bench-scaling: .venv/.tox
	$(RUN) compile-scaling -- transformer decoder position_bias unet unnamed_axes reflections \
		$(call record,compile-scaling)
	$(RUN) compile-scaling -- unnamed_axes branches --nodes 50 --stage export $(call record,export-scaling)
	$(RUN) node-tests -- $(call record,node-tests)

# It also counts the language model of `make bench-llm`, if that has been written.
bench-threads: .venv/.tox
	$(RUN) models -- $(MODELS)
	$(RUN) thread-balance -- $(FILES) $(wildcard models/llm/smol360M/Q4_0.gguf) $(call record,thread-balance)

bench-tune: .venv/.tox
	$(RUN) models -- mobilenetv2 resnet50 minilm
	$(RUN) tune-search -- $(call record,tune-search)
	$(RUN) tuner -- models/mobilenetv2.onnx models/resnet50.onnx models/minilm.onnx $(call record,tune-models)

bench-gpu: .venv/.tox checkers
	$(RUN) gpu-traffic -- $(call record,gpu-traffic)

# The in-order cores are known to fall short of the script's aim, so only the first run may fail the target.
bench-arm: .venv/.tox
	@command -v llvm-mca-19 >/dev/null || $(call INSTALL,llvm-19)
	$(RUN) arm-loops
	-$(RUN) arm-loops -- neoverse-n1 cortex-a55 cortex-a53 $(call record,arm-loops)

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
