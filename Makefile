# Each target makes .venv, and installs what it needs there.
PYTHON ?= python3
BIN := .venv/bin
MODELS ?= resnet18 resnet50 mobilenetv2 minilm vit

.PHONY: demo test test-full bench clean

demo: .venv/.tilewright
	$(BIN)/python examples/resnet18.py build/resnet18.onnx

test: .venv/.tox
	$(BIN)/tox run

test-full: .venv/.tox
	$(BIN)/tox run -e lint,types,package
	$(BIN)/tox run -e core -- --full

bench: .venv/.tox
	$(BIN)/tox run -e models -- $(MODELS)
	$(BIN)/tox run -e race -- $(MODELS:%=models/%.onnx)
	$(BIN)/tox run -e open-sizes -- $(filter %minilm.onnx,$(MODELS:%=models/%.onnx))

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
