# Each target sets up .venv for itself. PYTHON and TORCH choose the interpreter and the torch release.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test quick lint soak benchmark gpu-check

demo: .venv/.recipes
	$(BIN)/python launch/demo.py

test: lint .venv/.model
	$(BIN)/pytest -n 2 --dist loadgroup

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

# Each test worker has ranks of its own, which on one GPU share it.
gpu-check: .venv/.dev
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no GPU')"
	$(BIN)/pytest -q -n 4 tests/test_parity.py tests/test_resume.py \
		-k "(same_weights and 2-) or bf16 or fp16 or (resumes_from_every and language)"
	$(BIN)/python benchmarks/step_time.py --ranks 1 --no-frameworks --work ddp,fsdp,zero2,zero3 --precision bf16 \
		--layers 12 --heads 12 --width 768 --context 1024 --vocabulary 50304 --batch 32 --micro 16 --steps 10 --turns 2

benchmark: .venv/.benchmarks
	$(BIN)/python benchmarks/step_time.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/memory.py --large
	$(BIN)/python benchmarks/long_run.py
	$(BIN)/python benchmarks/save_stall.py
	$(BIN)/python benchmarks/manifest_scale.py

.venv/.recipes .venv/.benchmarks .venv/.dev: .venv/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
