PYTHON ?= python3
BIN := .venv/bin
# With torch_xla installed, any Trainer() asks the cloud metadata host for a TPU unless both are set.
NO_METADATA := TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=none

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/sparkgap demo

test: lint
	$(NO_METADATA) $(BIN)/pytest -n 2 $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(NO_METADATA) $(BIN)/python benchmarks/memory.py
	$(NO_METADATA) $(BIN)/python benchmarks/speed.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
