# `make demo` and `make test` set up everything that they need in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# mypy and import-linter need kernels/ and gpu_emulator/ inside reflite/. Without symbolic links, they check a copy.
LINKED := $(wildcard reflite/kernels/__init__.py)
SOURCE := $(if $(LINKED),.,build/source)
COPY_SOURCE := from shutil import *; rmtree('build/source', True); links = ('kernels', 'gpu_emulator'); \
	copytree('reflite', 'build/source/reflite', ignore=ignore_patterns(*links)); \
	[copytree(name, f'build/source/reflite/{name}') for name in links]; copy('pyproject.toml', 'build/source')

.PHONY: demo test lowest bench docs

# Exit status 1 means that a fault was found, which is the point of the demo.
demo: $(VENV)/core.installed
	@$(BIN)/reflite explain examples/int64_pad.tflite --log examples/int64_pad.log; test $$? -eq 1

test: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(if $(LINKED),,$(BIN)/python -c "$(COPY_SOURCE)")
	cd $(SOURCE) && $(abspath $(BIN))/mypy
	cd $(SOURCE) && $(abspath $(BIN))/lint-imports --no-cache
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto

# Tests that reach every dependency, with each at its declared lower bound. Those have wheels only for old Pythons.
LOWEST_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.10.*/bin/python) >=3.10,<3.12)
LOWEST := build/lowest/$(notdir $(BIN))/python
LOWEST_TESTS := tests/cli/test_commands.py tests/cli/test_check.py tests/compare/test_source.py \
	tests/runtime/test_inputs.py tests/targets/test_environments.py \
	tests/test_manual.py::test_the_python_runs
LOWEST_TOOLS := "pytest>=8" "pytest-xdist>=3" "markdown-it-py>=3"
lowest: $(VENV)/dev.installed
	$(BIN)/uv venv --quiet --clear --python "$(LOWEST_PYTHON)" build/lowest
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --editable ".[all]" $(LOWEST_TOOLS)
	OPENBLAS_NUM_THREADS=1 $(LOWEST) -m pytest -q -n auto $(LOWEST_TESTS)
	@# The kernels are held to the current official runtime, and not to the oldest that the tools work with.
	$(BIN)/uv pip install --quiet --python $(LOWEST) $(shell grep ^ai-edge-litert== constraints.txt)
	OPENBLAS_NUM_THREADS=1 $(LOWEST) -m pytest -q tests/kernels/test_conversion.py

bench: $(VENV)/dev.installed
	$(BIN)/python -m bench

docs: $(VENV)/dev.installed
	$(BIN)/python -m reflite.report.manual docs
	$(BIN)/python -m tests.diagnose.gallery docs

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core.installed: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) --editable .
	@touch $@

$(VENV)/dev.installed: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) --editable ".[dev]"
	@touch $@ $(VENV)/core.installed
