# Each target first installs the package into .venv. To use an environment that already has the
# dependencies, name its interpreter: make test-gpu PYTHON=python3
VENV := .venv
PYTHON := $(VENV)/bin/python
INSTALLED := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/.installed)

# On Linux, PyPI's torch brings gigabytes of CUDA libraries. Without a GPU, set this to the
# address of PyTorch's CPU-only index to do without them.
TORCH_INDEX ?=
PYTEST_ARGS ?=
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

PIP_INSTALL := $(VENV)/bin/python -m pip install --constraint constraints.txt
# conftest.py groups the tests that share servers and engines, and orders the groups.
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder
# pytest would recompile every package that has a plug-in, in each of its processes.
PLUGINS := --disable-plugin-autoload -p xdist -p hypothesispytest
GENERATE := $(PYTHON) -m stateline generate $(DEMO_MODEL) --temperature 0

.PHONY: install demo test test-gpu test-slow test-accuracy lint docs

install: $(INSTALLED)

demo: install
	$(GENERATE) --chat "What is the capital of France?"
	$(GENERATE) --chat "Write a Python function that reverses a string." --max-tokens 96

# Tests start many processes, and with PYTHONDONTWRITEBYTECODE each would compile the package.
test: install
	$(PYTHON) -m compileall -q src
	$(PYTHON) -m pytest -m "not slow and not gpu" $(PLUGINS) $(IN_PARALLEL) $(PYTEST_ARGS)

test-gpu: install
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA GPU found.')"
	$(PYTHON) -m pytest $(PYTEST_ARGS)

test-slow: install
	$(PYTHON) -m pytest -m "slow and not gpu" $(PYTEST_ARGS)

test-accuracy: install
	$(PYTHON) -m pytest tests/accuracy $(PYTEST_ARGS)

docs: install
	$(PYTHON) -m tests.drop_in.flag_manual > docs/flags.md

lint: install
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(patsubst ./,,$(dir $(PYTHON)))lint-imports

$(VENV)/bin/pip:
	python3 -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/bin/pip
ifneq ($(TORCH_INDEX),)
	$(PIP_INSTALL) --index-url $(TORCH_INDEX) torch
endif
	$(PIP_INSTALL) --editable ".[dev]"
	touch $@
