PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu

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
	$(BIN)/python tools/benchmark.py --device cuda --attention triton

# mmengine asks for the desktop OpenCV, which needs libGL. The headless build runs anywhere.
define install
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e "$(1)"
	$(BIN)/pip uninstall --quiet --yes opencv-python
	$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	touch $@
endef

.venv/.installed: pyproject.toml setup.py
	$(call install,.)

.venv/.installed-dev: pyproject.toml setup.py
	$(call install,.[dev])
	touch .venv/.installed
