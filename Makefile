PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run test lint setup

run: $(VENV)/.installed
	$(BIN)/xrt run smoke $(ARGS)

test: setup
	$(BIN)/python -m pytest --numprocesses=2 $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without libtpu the tests still run, and those that need it fail.
setup: $(VENV)/.installed-dev
	@$(MAKE) --silent $(VENV)/.installed-tpu || \
		echo "libtpu could not be installed, so tests/test_tpu_compiler.py will fail." >&2

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) '.[dev]'
	touch $@

$(VENV)/.installed-tpu: $(VENV)/.installed-dev
	$(INSTALL) '.[tpu]'
	touch $@
