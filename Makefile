# Most targets set up .venv for themselves. PYTHON and TORCH choose the interpreter and the torch release.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PART ?= 1,2,3,4,5
DEVICE ?= cuda
LIMIT ?= 450
REPORT ?= gpu-report.md
WHEELS ?= wheels
NODE_PYTHON ?= 3.12
NODE_CPU ?= x86_64
demo test test-full quick lint soak benchmark device-check: export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-full quick lint bytecode soak benchmark device-check gpu-check gpu-wheels

demo: .venv/.recipes
	$(BIN)/python launch/demo.py

test: lint bytecode .venv/.model
	$(BIN)/pytest -n 2 --dist loadgroup -m "not full"

test-full: lint bytecode .venv/.model
	$(BIN)/pytest -n 2 --dist loadgroup

quick: .venv/.dev
	$(BIN)/pytest -q -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests start a hundred processes. Under PYTHONDONTWRITEBYTECODE each would compile the package anew.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q scaletrain

# The tests themselves stay offline.
.venv/.model: .venv/.dev
	$(BIN)/hf download distilbert/distilgpt2 config.json generation_config.json model.safetensors tokenizer.json \
		tokenizer_config.json vocab.json merges.txt && touch $@ || echo "distilgpt2 can't be downloaded"

soak: .venv/.dev
	$(BIN)/python tests/soak.py --kills 100

device-check: .venv/.dev
	$(BIN)/pytest -q tests/test_device.py tests/test_features_on_device.py

# These two use PYTHON as it is, with no .venv: a compute node has its own torch and no network.
gpu-check:
	$(PYTHON) tests/gpu/check.py --part "$(PART)" --device "$(DEVICE)" --seconds "$(LIMIT)" \
		--wheels "$(WHEELS)" --report "$(REPORT)"

gpu-wheels:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir "$(WHEELS)" "deepspeed>=0.20.3,<0.21"
	$(PYTHON) -m pip download --quiet --dest "$(WHEELS)" --only-binary :all: --python-version $(NODE_PYTHON) \
		--platform manylinux_2_28_$(NODE_CPU) --platform manylinux2014_$(NODE_CPU) --requirement tests/gpu/wheels.txt
	$(PYTHON) -m pip download --quiet --dest "$(WHEELS)" --only-binary :all: --python-version $(NODE_PYTHON) --no-deps \
		--platform manylinux_2_28_$(NODE_CPU) --platform manylinux2014_$(NODE_CPU) --requirement tests/gpu/wheels-alone.txt

benchmark: .venv/.benchmarks
	$(BIN)/python benchmarks/step_time.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/memory.py --large
	$(BIN)/python benchmarks/long_run.py
	$(BIN)/python benchmarks/control_traffic.py
	$(BIN)/python benchmarks/save_stall.py
	$(BIN)/python benchmarks/manifest_scale.py
	$(BIN)/python benchmarks/muon.py
	$(BIN)/python benchmarks/loss_memory.py
	$(BIN)/python benchmarks/corpus_memory.py
	$(BIN)/python benchmarks/mixtures.py
	$(BIN)/python benchmarks/fine_tuning.py
	$(BIN)/python benchmarks/spikes.py
	$(BIN)/python benchmarks/parallelism.py

.venv/.recipes .venv/.benchmarks .venv/.dev: .venv/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
