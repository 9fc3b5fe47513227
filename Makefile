# The version in .python-version where it is installed, and otherwise the default Python.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu upgrade

demo: .venv/.installed
	$(BIN)/swin-mm demo

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-gpu: .venv/.installed-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no CUDA device'"
	$(BIN)/pytest tests/cuda
	$(BIN)/python tools/benchmark.py --device cuda
	SWIN_MM_TRITON=1 $(BIN)/pytest tests/cuda
	SWIN_MM_TRITON=1 $(BIN)/python tools/benchmark.py --device cuda

# Moves constraints.txt to the latest releases that fit together. The next `make` installs them.
upgrade: | $(BIN)/python
	$(BIN)/python tools/upgrade.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

# mmengine asks for the desktop OpenCV, which needs libGL. The headless build runs anywhere.
define install
	$(INSTALL) -e "$(1)"
	$(BIN)/pip uninstall --quiet --yes opencv-python
	$(INSTALL) --force-reinstall --no-deps opencv-python-headless
	touch $@
endef

.venv/.installed: pyproject.toml setup.py constraints.txt | $(BIN)/python
	$(call install,.)

.venv/.installed-dev: pyproject.toml setup.py constraints.txt | $(BIN)/python
	$(call install,.[dev])
	touch .venv/.installed
