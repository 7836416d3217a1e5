PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test lint benchmark gpu-check

install: .venv/.installed

demo: .venv/.installed
	$(BIN)/python train.py +sweep=demo run_root=demo/runs logger=none
	$(BIN)/python evaluate.py runs=demo/runs 'analysis=[loss,well]' out=demo/report logger=none
	$(BIN)/python train.py +sweep=demo_task run_root=demo/task_runs logger=none
	$(BIN)/python evaluate.py runs=demo/task_runs out=demo/task_report logger=none

test: .venv/.developing
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.developing
	$(BIN)/python -m benchmarks

gpu-check: .venv/.installed
	$(PIP) --editable '.[pretrained]'
	$(BIN)/python -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.developing: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ .venv/.installed
