PYTHON ?= python3
BIN := .venv/bin
DATA ?= ../shared
# NVIDIA publishes the bindings that the GPU tests use for x86 Linux.
NVIDIA_BINDINGS := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),.venv/nvidia-bindings)

.PHONY: setup demo test test-slow lint test-gpu bench

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/mqa-deploy demo

.venv/nvidia-bindings: tests/support/gpu/bindings.py | setup
	$(BIN)/python -m tests.support.gpu.bindings
	touch $@

test: setup $(NVIDIA_BINDINGS)
	$(BIN)/python -m pytest -m "not slow" $(TESTS)

test-slow: setup $(NVIDIA_BINDINGS)
	$(BIN)/python -m pytest -m slow $(TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Uses the Python that is active, since a Jetson's TensorRT comes with its system.
test-gpu:
	$(PYTHON) -m mqa_deploy doctor --test --device cuda
ifdef MODEL
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
		$(PYTHON) -m mqa_deploy build-engine "$(MODEL)" --fp16 -o "$$folder/m.engine"
endif

bench: setup
	$(BIN)/python -m benchmarks.peers --data $(DATA)
	$(BIN)/python -m benchmarks.untuned --data $(DATA)
