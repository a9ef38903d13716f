# Each target sets up .venv for itself. PYTHON and TORCH choose the interpreter and the torch release.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test quick lint soak benchmark

demo: .venv/.recipes
	$(BIN)/python launch/demo.py

test: lint .venv/.model
	$(BIN)/pytest

quick: .venv/.dev
	$(BIN)/pytest -q -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests themselves stay offline.
.venv/.model: .venv/.dev
	$(BIN)/hf download distilbert/distilgpt2 config.json generation_config.json model.safetensors tokenizer.json \
		tokenizer_config.json vocab.json merges.txt && touch $@ || echo "distilgpt2 can't be downloaded"

soak: .venv/.dev
	$(BIN)/python tests/soak.py --kills 100

benchmark: .venv/.recipes
	$(BIN)/python benchmarks/step_time.py
	$(BIN)/python benchmarks/save_stall.py
	$(BIN)/python benchmarks/manifest_scale.py

.venv/.recipes .venv/.dev: .venv/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
