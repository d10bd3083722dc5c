PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-slow

install: .venv/installed

# mmcv asks for the OpenCV build that needs libGL. The headless one has the same API and runs anywhere.
.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	$(BIN)/pip uninstall --yes opencv-python opencv-python-headless
	$(BIN)/pip install --no-deps opencv-python-headless
	touch $@

demo: install
	$(BIN)/densevit demo

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# By default xdist would leave the files with the fewest tests for last, and those are the longest.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: install
	$(BIN)/pytest -m slow
