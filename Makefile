# Each target builds the environment that it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
IPU_VENV ?= .venv-ipu
BIN := $(VENV)/bin

.PHONY: quickstart install test lint test-ipu benchmark docs

quickstart: install
	$(BIN)/pipetune train --config quickstart.yml

install: $(VENV)/installed

test: $(VENV)/installed-for-tests
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The IPU tests compare with the cpu back end, which runs in the other environment.
test-ipu: $(IPU_VENV)/installed install
	HOST_PYTHON=$(abspath $(BIN)/python) PYTHONPATH=$(abspath tests/backends/ipu/standin) \
		$(IPU_VENV)/bin/pytest --numprocesses 2 --dist worksteal tests/backends/ipu

benchmark: $(VENV)/installed-for-tests
	$(BIN)/python -m benchmarks.speed $(ARGS)

docs: install
	$(BIN)/python -m pipetune.options.reference > docs/options.md

$(VENV)/installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'This needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12 $(MAKECMDGOALS)'; exit 2; }
	$(PYTHON) -m venv $(VENV)
	@echo 'Installing TensorFlow and the other libraries; this takes a minute or two.'
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

$(VENV)/installed-for-tests: $(VENV)/installed requirements-test.txt
	$(BIN)/pip install --quiet --requirement requirements.txt --requirement requirements-test.txt
	touch $@

$(IPU_VENV)/installed: pyproject.toml requirements-ipu.txt tests/backends/ipu/make_environment.sh
	tests/backends/ipu/make_environment.sh $(IPU_VENV)
	touch $@
