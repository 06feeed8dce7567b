PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
# Two test processes with a thread each beat one with two: the models are tiny.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest

.PHONY: demo ui lint test test-slow test-cluster

demo: .venv/installed
	@$(BIN)/capprov run

ui: .venv/installed
	@$(BIN)/capprov ui

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: .venv/installed-dev
	$(PYTEST) --numprocesses 2 --dist loadfile

test-slow: .venv/installed-dev
	$(PYTEST) -m slow --numprocesses 2 --dist loadfile

test-cluster: .venv/installed-dev
	$(PYTEST) -m cluster

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "capprov needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv (about 7 GB, most of it PyTorch) ..." >&2
	$(INSTALL) .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv, with the development tools ..." >&2
	$(INSTALL) '.[dev]'
	@touch $@ .venv/installed
