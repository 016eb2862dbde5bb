VENV ?= .venv

# The path of the first installed Python among the versions in $(1). PYENV_VERSION lets pyenv's shims
# start a version other than the one in .python-version.
find_python = $(shell for version in $(1); do \
	PYENV_VERSION=$$version python$$version -c 'import sys; print(sys.executable)' 2>/dev/null && break; done)
# 3.14 comes first because onnxruntime has no build for 3.15.
PYTHON ?= $(or $(call find_python,3.14 3.15 3.13 3.12),python3)
# A requirement such as torch==2.11.0. By default pip takes the newest torch that setup.cfg allows.
TORCH ?= torch
# Further arguments of `pip install`, such as --extra-index-url https://download.pytorch.org/whl/cpu
PIP_ARGS ?=

PYTEST = OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install demo test test-all lint bundles weights benchmark gpu-report

install: $(VENV)/.ready

# An existing environment of another Python version, such as 3.11, is replaced.
$(VENV)/.ready: setup.cfg
	test "$$($(VENV)/bin/python --version 2>/dev/null)" = "$$($(PYTHON) --version)" || $(PYTHON) -m venv --clear $(VENV)
	$(VENV)/bin/python -m pip install --quiet $(PIP_ARGS) "$(TORCH)" --editable ".[dev]"
	touch $@

demo: $(VENV)/.ready
	$(VENV)/bin/python -m monai_ext demo

test: $(VENV)/.ready
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.ready
	$(PYTEST) $(ARGS)

lint: $(VENV)/.ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/python -m mypy

bundles: $(VENV)/.ready
	$(VENV)/bin/python -m monai_ext.zoo.generate

# Trains the shipped weights, or resumes that training. See docs/weights.md.
weights: $(VENV)/.ready
	$(VENV)/bin/python -m recipe $(ARGS)

.venv-nnunet/.ready:
	$(PYTHON) -m venv .venv-nnunet
	.venv-nnunet/bin/pip install --quiet $(PIP_ARGS) "$(TORCH)" nnunetv2
	touch $@

benchmark: $(VENV)/.ready .venv-nnunet/.ready
	$(VENV)/bin/python -m benchmarks --nnunet .venv-nnunet $(ARGS)

# Writes gpu-report.txt in five minutes on a GPU. Needs no network after `make install`.
gpu-report: $(VENV)/.ready
	$(VENV)/bin/python -m benchmarks.gpu $(ARGS)

include integration.mk
