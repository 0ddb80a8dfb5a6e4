PYTHON ?= python3
BIN := .venv/bin
DATA ?= ../shared

.PHONY: setup demo test lint test-gpu bench

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/python -m mqa_deploy.demo

test: setup
	$(BIN)/python -m pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Uses the Python that is active, since a Jetson's TensorRT comes with its system.
test-gpu:
	$(PYTHON) -m benchmarks.gpu_checks $(MODEL)

bench: setup
	$(BIN)/python -m benchmarks.peers --data $(DATA)
