# Each target builds the environment that it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
IPU_VENV ?= .venv-ipu
ARM_VENV ?= .venv-arm
CUDA_VENV ?= .venv-cuda
TPU_VENV ?= .venv-tpu
BIN := $(VENV)/bin
# These need Keras and TensorBoard, or the Hub. `make test-cuda` runs all the other tests of the xla back end.
XLA_TESTS_WITH_NEEDS := tests/backends/xla/test_runs.py tests/backends/xla/test_layout.py
OTHER_XLA_TESTS := $(filter-out $(XLA_TESTS_WITH_NEEDS),$(wildcard tests/backends/xla/test_*.py))

.PHONY: quickstart install test test-all lint test-ipu test-arm test-cuda test-tpu benchmark docs

quickstart: install
	$(BIN)/pipetune train --config quickstart.yml

install: $(VENV)/installed

test: $(VENV)/installed-for-tests
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow and not tpu and not cuda'

test-all: $(VENV)/installed-for-tests $(IPU_VENV)/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(addprefix --ignore=,$(OTHER_XLA_TESTS))
	$(MAKE) test-ipu

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The IPU tests compare with the cpu back end, which runs in the other environment.
test-ipu: $(IPU_VENV)/installed install
	HOST_PYTHON=$(abspath $(BIN)/python) PYTHONPATH=$(abspath tests/backends/ipu/standin) \
		$(IPU_VENV)/bin/pytest --numprocesses 2 --dist worksteal tests/backends/ipu

# --confcutdir leaves out tests/conftest.py, which needs JAX.
test-arm: $(ARM_VENV)/installed $(VENV)/installed-for-tests
	ARM_PYTHON=$(abspath $(ARM_VENV)/bin/python) $(BIN)/pytest --numprocesses 2 --dist worksteal tests/arm
	$(ARM_VENV)/bin/python -m pytest --numprocesses 2 --dist worksteal -m 'not slow' \
		--confcutdir tests/backends/cpu/kernels tests/backends/cpu/kernels

# XLA's compiler for GPUs needs no GPU. This environment also has a later Python and a later JAX than the others.
test-cuda: $(CUDA_VENV)/installed
	HF_HUB_OFFLINE=1 $(CUDA_VENV)/bin/pytest --numprocesses 2 --dist worksteal -m 'not tpu' $(OTHER_XLA_TESTS)

# libtpu has an environment of its own, so that no other test can start it.
test-tpu: $(TPU_VENV)/installed
	$(TPU_VENV)/bin/pytest --numprocesses 2 -m tpu tests/backends/xla/test_tpu.py

benchmark: $(VENV)/installed-for-tests
	$(BIN)/python -m benchmarks.speed $(ARGS)

docs: install
	$(BIN)/python -m pipetune.options.reference > docs/options.md

$(VENV)/installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'This needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12 $(MAKECMDGOALS)'; exit 2; }
	$(PYTHON) -m venv $(VENV)
	@echo 'Installing the libraries; this takes about a minute.'
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

$(VENV)/installed-for-tests: $(VENV)/installed requirements-test.txt
	$(BIN)/pip install --quiet --requirement requirements.txt --requirement requirements-test.txt
	touch $@

$(IPU_VENV)/installed: pyproject.toml requirements-ipu.txt tests/backends/ipu/make_environment.sh
	tests/backends/ipu/make_environment.sh $(IPU_VENV)
	touch $@

$(ARM_VENV)/installed: requirements.txt requirements-test.txt $(addprefix tests/arm/,make_environment.sh requirements.txt cpuinfo) \
		| $(VENV)/installed
	tests/arm/make_environment.sh $(ARM_VENV) $(BIN)/python
	touch $@

$(CUDA_VENV)/installed: pyproject.toml tests/backends/xla/make_environment.sh
	tests/backends/xla/make_environment.sh $(CUDA_VENV)
	touch $@

$(TPU_VENV)/installed: pyproject.toml requirements.txt requirements-test.txt
	$(PYTHON) -m venv $(TPU_VENV)
	$(TPU_VENV)/bin/pip install --quiet --constraint requirements.txt --constraint requirements-test.txt \
		pytest pytest-xdist --editable '.[tpu]'
	touch $@
