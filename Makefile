PYTHON ?= python3
BIN := .venv/bin

# The oldest and the newest torch that pyproject.toml allows.
TORCH_ENDS := 2.9.0 2.14.1
TORCH_VENVS ?= .venv-

.PHONY: demo test test-torch-ends lint bench

demo: .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -q
	tests/virtual_npu/run

test-torch-ends: $(TORCH_ENDS:%=test-torch-%)

test-torch-%: $(TORCH_VENVS)torch-%/.test
	OMP_NUM_THREADS=1 $(TORCH_VENVS)torch-$*/bin/python -m pytest -n auto --maxprocesses 8 --dist worksteal -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[test,examples,benchmarks,lint]"
	touch $@ .venv/.demo

.PRECIOUS: $(TORCH_VENVS)torch-%/.test
$(TORCH_VENVS)torch-%/.test: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q torch==$* -e ".[test,examples,benchmarks]"
	touch $@
