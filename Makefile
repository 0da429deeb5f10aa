PYTHON ?= python3
# The engines need different versions of torch, so each has an environment of its own.
JAX := .venv
XLA := .venv-xla
ENGINES := $(JAX) $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(XLA))
# The environment for targets that take one engine. ENGINE=torch_xla chooses the other.
ONE := $(if $(filter torch_xla,$(ENGINE)),$(XLA),$(JAX))
# The libraries need torchvision, and so have environments of their own.
LIBRARIES := .venv-libraries$(if $(filter torch_xla,$(ENGINE)),-xla)
LIBRARY_NAMES := darts lightly peft pytorch-forecasting scvi-tools segmentation-models-pytorch timm torch-geometric
# With torch_xla installed, any Trainer() asks the cloud metadata host for a TPU unless both are set.
NO_METADATA := TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=none
PARALLEL := -n 2 --dist loadgroup

.PHONY: demo test test-mesh test-pieces test-examples test-vendors test-torch test-torchvision test-libraries test-operators test-tpu-compiler lint bench

demo: $(JAX)/installed
	$(JAX)/bin/sparkgap demo

ifdef ARGS
test: lint $(ONE)/installed
	$(NO_METADATA) $(ONE)/bin/pytest $(PARALLEL) $(ARGS)
else
test:
	$(MAKE) -j 2 $(ENGINES:%=%/installed) $(ENGINES:%=hpu-in-%) torch_tpu-in-$(JAX) $(ENGINES:%=mesh-in-%) lint
	$(MAKE) $(ENGINES:%=suite-in-%)
	@echo 'Left out: the tests that need libtpu, the TPU compiler. `make test-tpu-compiler` installs it and runs them.'
endif

# What no engine affects runs once. torch_xla takes long over the tests named here, which have targets of their own.
PIECES := test_same_result_when_forced_into_pieces
EXAMPLES := test_the_example_learns or test_demo_learns
suite-in-%: %/installed
	$(NO_METADATA) $*/bin/pytest $(PARALLEL) $(if $(filter $(XLA),$*),-m 'xla or contract' -k 'not ($(PIECES) or $(EXAMPLES))')

test-pieces: $(XLA)/installed
	$(NO_METADATA) $(XLA)/bin/pytest -n 2 tests/replay/test_footguns.py -k $(PIECES)

test-examples: $(XLA)/installed
	$(NO_METADATA) $(XLA)/bin/pytest -n 2 -k '$(EXAMPLES)'

mesh-in-%: %/installed
	$(NO_METADATA) $*/bin/pytest -q tests/mesh --mesh

# A device cannot be unloaded, so each stand-in has a process of its own.
REPLAY_SUITES := $(addprefix tests/,replay/test_footguns.py replay/test_reach.py replay/test_replay_function.py \
	plugins/test_parity.py plugins/test_fabric.py)
SLICE := conformance or test_replayed and (Keeps or ModeSwitch) or either_path and Global or really_rounded
# Gaudi gets the long jobs. TorchTPU gets the doctor's test, which has short ones.
LONG_JOBS := test_replay_under_ddp or test_fsdp_has
DOCTOR := test_devices_and_doctor
# Gaudi's software also comes with torch 2.9, which the other environment has.
ON_OLD_TORCH := test_one_device or test_ddp or test_replay_has or one_launch
hpu-in-%: %/installed
	$(NO_METADATA) $*/bin/pytest -q tests/conformance $(REPLAY_SUITES) --device hpu \
		-k '$(if $(filter $(XLA),$*),$(ON_OLD_TORCH),($(SLICE)) and not $(DOCTOR))'

torch_tpu-in-%: %/installed
	$(NO_METADATA) $*/bin/pytest -q tests/conformance $(REPLAY_SUITES) --device torch_tpu -k '($(SLICE)) and not ($(LONG_JOBS))'

test-vendors: $(ONE)/installed
	$(NO_METADATA) $(ONE)/bin/pytest -n 2 $(REPLAY_SUITES) --device hpu $(ARGS)
	$(NO_METADATA) $(ONE)/bin/pytest -n 2 $(REPLAY_SUITES) --device torch_tpu $(ARGS)
	$(NO_METADATA) $(ONE)/bin/pytest tests/conformance/test_jobs.py --device torch_tpu -k '$(LONG_JOBS)'
	$(NO_METADATA) $(ONE)/bin/pytest tests/conformance --device hpu -k '$(DOCTOR) or test_fsdp_has'

test-mesh: mesh-in-$(ONE)

test-torch: .venv-torch-$(VERSION)/installed
	$(NO_METADATA) $(<D)/bin/pytest $(PARALLEL) $(or $(ARGS),tests/contracts tests/engines tests/replay)

test-torchvision: .venv-torch-2.14.1/installed
	$(<D)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1
	$(NO_METADATA) $(<D)/bin/pytest -n 2 --torchvision tests/engines/on_jax/test_torchvision.py

test-libraries: $(LIBRARIES)/installed
	$(NO_METADATA) $(LIBRARIES)/bin/pytest --libraries tests/libraries $(ARGS)

test-operators: $(ONE)/installed
	$(NO_METADATA) $(ONE)/bin/python tests/operators/sweep.py $(ARGS)

test-tpu-compiler: $(ONE)/tpu-compiler
	$(NO_METADATA) $(ONE)/bin/pytest tests/dry_run --tpu-compiler

lint: $(JAX)/installed
	$(JAX)/bin/ruff check .
	$(JAX)/bin/ruff format --check .
	$(JAX)/bin/mypy
	$(JAX)/bin/lint-imports --no-cache

bench: $(ENGINES:%=%/installed)
	$(NO_METADATA) $(JAX)/bin/python benchmarks/speed.py $(ARGS)

bench-libraries: .venv-libraries/installed
	$(NO_METADATA) $(<D)/bin/python benchmarks/libraries.py $(ARGS)

bench-resnet: .venv-libraries/installed .venv-libraries-xla/installed
	$(NO_METADATA) $(<D)/bin/python benchmarks/speed.py resnet18 $(ARGS)

bench-preflight: $(ONE)/tpu-compiler
bench-%: $(ONE)/installed
	$(NO_METADATA) $(ONE)/bin/python benchmarks/$*.py

$(JAX)/installed: pyproject.toml constraints/common.txt constraints/jax.txt
	test -x $(JAX)/bin/pip || $(PYTHON) -m venv $(JAX)
	$(JAX)/bin/pip install --quiet --constraint constraints/jax.txt --editable '.[dev-jax]'
	touch $@

$(XLA)/installed: pyproject.toml constraints/common.txt constraints/torch_xla.txt
	test -x $(XLA)/bin/pip || $(PYTHON) -m venv $(XLA)
	$(XLA)/bin/pip install --quiet --constraint constraints/torch_xla.txt --editable '.[dev]'
	touch $@

.venv-libraries/installed: pyproject.toml constraints/common.txt constraints/libraries.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints/libraries.txt \
		torch==2.14.1 torchvision==0.29.1 jax==0.10.2 $(LIBRARY_NAMES) --editable '.[dev-jax]'
	touch $@

.venv-libraries-xla/installed: pyproject.toml constraints/common.txt constraints/libraries.txt constraints/torch_xla.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints/libraries.txt --constraint constraints/torch_xla.txt \
		torchvision==0.24.1 $(LIBRARY_NAMES) --editable '.[dev]'
	touch $@

# It gets the newest jax that its Python allows.
.PRECIOUS: .venv-torch-%/installed
.venv-torch-%/installed: pyproject.toml constraints/common.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints/common.txt 'torch==$*' --editable '.[dev-jax]'
	touch $@

.venv-torch-/installed:
	$(error Name a version of torch, as in `make test-torch VERSION=2.14.1`)

$(JAX)/tpu-compiler: $(JAX)/installed
	$(JAX)/bin/pip install --quiet --constraint constraints/jax.txt --editable '.[dev-jax,jax-tpu]'
	touch $@

$(XLA)/tpu-compiler: $(XLA)/installed
	$(XLA)/bin/pip install --quiet --constraint constraints/torch_xla.txt --editable '.[dev,preflight]'
	touch $@
