PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run quick test lint setup

run: $(VENV)/.installed
	$(BIN)/xrt run smoke $(ARGS)

quick: lint
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal --quiet -m 'not processes and not lengthy' $(ARGS)

test: setup
	$(BIN)/python -m pytest --numprocesses=2 $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/.installed-dev
	scripts/install_test_programs.sh

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) '.[dev]'
	touch $@
