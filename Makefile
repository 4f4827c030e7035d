PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
OFFLINE_TESTS := HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
LLAMA_SERVER ?= $(or $(shell command -v llama-server),.venv/llama/bin/llama-server)

.PHONY: demo test test-processes test-real test-llama test-install test-lowest gpu lint docs install

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tutee needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/tutee demo

test: $(INSTALLED)
	$(OFFLINE_TESTS)

# Real gloo ranks, and kills.
test-processes: $(INSTALLED)
	$(OFFLINE_TESTS) -m processes

# Downloads models from the hub, and needs Chromium on the PATH.
test-real: $(INSTALLED)
	$(BIN)/pytest -m real

# Starts llama-server on loopback, with models that Tutee exports. Without one on the PATH it needs micromamba.
test-llama: $(INSTALLED) $(LLAMA_SERVER)
	LLAMA_SERVER=$(abspath $(LLAMA_SERVER)) $(BIN)/pytest -m llama

.venv/llama/bin/llama-server:
	micromamba create --yes --quiet --prefix $(abspath .venv/llama) --channel conda-forge 'llama.cpp=*=cpu*'

# Builds the wheel, and installs it with no extras outside the checkout.
test-install: $(INSTALLED)
	$(BIN)/pytest -m install

# Every dependency at its floor, in 7 GB. Unpinned, datasets would rise to suit the newest fsspec.
# Older transformers drops Gemma 2's soft cap, so that family takes the plain path there.
LOWEST := .venv/lowest
test-lowest: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct datasets==4.0.0 \
		--editable '.[anthropic,bleu,datasets,diffusion,embeddings,gguf,lora,onnx,openai,tensorboard,timm,wandb]'
	$(BIN)/uv pip install --quiet --python $(LOWEST) hypothesis pytest
	HF_HUB_OFFLINE=1 $(LOWEST)/bin/pytest -k 'not gemma2'

# Needs no download. GPU_PYTHON is any Python with a GPU build of torch; TRL and Liger are compared if it has them.
GPU_PYTHON ?= $(BIN)/python
gpu:
	HF_HUB_OFFLINE=1 PYTHONPATH=src $(GPU_PYTHON) -m pytest -m gpu
	HF_HUB_OFFLINE=1 PYTHONPATH=src $(GPU_PYTHON) benchmarks/gpu.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/python docs/generate_options.py > docs/options.md
