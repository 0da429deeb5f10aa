PYTHON ?= python3
BIN := .venv/bin
# TorchTPU needs a newer torch than torch_xla allows.
NEWER := .venv-torch-2.13
# With torch_xla installed, any Trainer() asks the cloud metadata host for a TPU unless both are set.
NO_METADATA := TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=none

.PHONY: demo test test-mesh test-operators test-tpu-compiler lint bench bench-memory bench-overlap bench-mesh bench-preflight

demo: .venv/installed
	$(BIN)/sparkgap demo

ifdef ARGS
test: lint
	$(NO_METADATA) $(BIN)/pytest -n 2 --dist loadgroup $(ARGS)
else
test:
	$(MAKE) -j 2 --output-sync lint newer-torch-hpu newer-torch-torch_tpu
	$(NO_METADATA) $(BIN)/pytest -n 2 --dist loadgroup
	$(MAKE) -j 2 --output-sync test-mesh stand-in-hpu stand-in-torch_tpu
	@echo 'Left out: the tests that need libtpu, the TPU compiler. `make test-tpu-compiler` installs it and runs them.'
endif

test-mesh: .venv/installed
	$(NO_METADATA) $(BIN)/pytest tests/mesh --mesh

test-operators: .venv/installed
	$(NO_METADATA) $(BIN)/python tests/operators/sweep.py $(ARGS)

test-tpu-compiler: .venv/tpu-compiler
	$(NO_METADATA) $(BIN)/pytest tests/dry_run --tpu-compiler

# A device cannot be unloaded, so each stand-in has a process of its own.
stand-in-%: .venv/installed
	$(NO_METADATA) $(BIN)/pytest tests/conformance --device $* -k 'test_one_device or test_ddp'

newer-torch-%: $(NEWER)/installed
	$(NO_METADATA) $(NEWER)/bin/pytest tests/conformance --device $*

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/installed
	$(NO_METADATA) $(BIN)/python benchmarks/speed.py $(ARGS)

bench-preflight: .venv/tpu-compiler
bench-memory bench-overlap bench-mesh bench-preflight: bench-%: .venv/installed
	$(NO_METADATA) $(BIN)/python benchmarks/$*.py

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/tpu-compiler: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,preflight]'
	touch $@

$(NEWER)/installed: pyproject.toml constraints.txt
	test -x $(NEWER)/bin/pip || $(PYTHON) -m venv $(NEWER)
	grep -v '^torch[-=]' constraints.txt > $(NEWER)/constraints.txt
	$(NEWER)/bin/pip install --quiet --constraint $(NEWER)/constraints.txt torch==2.13.0 pytest --editable .
	touch $@
