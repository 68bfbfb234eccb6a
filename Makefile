PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install run test test-quick test-oldest test-matrix test-vllm lint records

install: .venv/.installed

# torch goes in first, since DeepSpeed's build looks for it.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt torch
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[deepspeed,judge,tensorboard,webui,dev]'
	touch $@

# About half of the sample, so that it ends within minutes. Flags of your own, in ARGS, replace these.
run: ARGS ?= --max_train_samples 640
run: install
	$(BIN)/accelerate launch --config_file accelerate_configs/single_gpu.yaml recipes/summarize_ppo.py $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow and not matrix'

# The oldest release of each dependency that pyproject.toml admits. pip cannot choose those; uv can.
$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct \
		--requirements pyproject.toml --extra deepspeed --extra judge --extra tensorboard --extra webui
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --editable '.[dev]'
	touch $@

test-oldest: $(OLDEST)/.installed
	PATH="$(CURDIR)/$(OLDEST)/bin:$$PATH" pytest --numprocesses 2 --dist loadfile -m 'not slow and not matrix' $(ARGS)

test-matrix: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m matrix

# In an environment that has vLLM, pytest and this package: make test-vllm PYTHON=path/to/its/python
test-vllm:
	$(PYTHON) -c 'import vllm'
	$(PYTHON) -m pytest -m matrix tests/ppo/test_real_vllm.py tests/ppo/test_real_engine.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/options.md, the tables of docs/models.md, the web form's outlines, and the record of public names.
records: install
	$(BIN)/python -m tests.records
