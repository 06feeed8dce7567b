PYTHON ?= python3
# PyTorch's build. On a machine that has no GPU but shares its .venv with some that do, give TORCH=cuda.
TORCH ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo cuda || echo cpu)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Two test processes with a thread each beat one with two: the models are tiny.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest

.PHONY: demo ui lint test test-slow test-cluster test-trainers

demo: .venv/installed
	@$(BIN)/capprov run
	@echo "To type capprov commands, such as those above, first run: . $(BIN)/activate" >&2

ui: .venv/installed
	@$(BIN)/capprov ui

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: .venv/installed-dev
	$(PYTEST) --numprocesses 2 --dist loadfile

# The tests of the UI mostly wait for its daemon, so a third process keeps both cores busy.
test-slow: .venv/installed-dev
	$(PYTEST) -m slow --numprocesses 3 --dist loadfile

test-cluster: .venv/installed-dev
	$(PYTEST) -m cluster

test-trainers: .venv/installed-dev
	$(PIP) --editable '.[trainers]'
	$(PYTEST) -m trainers -rP

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "capprov needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# PyPI has only the CUDA build for Linux. uv knows where PyTorch keeps the other, and pip then finds it installed.
.venv/torch: constraints.txt | $(BIN)/python
ifeq ($(TORCH),cpu)
	@echo "No GPU here, so fetching PyTorch's CPU build ..." >&2
	@$(PIP) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt \
		--torch-backend cpu --no-deps torch torchaudio torchvision \
		|| echo "The CPU build cannot be had here. PyPI's works too, but takes 5 GB more on Linux." >&2
endif
	@touch $@

.venv/installed: pyproject.toml .venv/torch
	@echo "Installing into .venv ..." >&2
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml .venv/torch
	@echo "Installing into .venv, with the development tools ..." >&2
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/installed
