PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 3

.PHONY: demo test lint lab
demo: .venv/.lab
	@$(BIN)/sidestep demo

lab: .venv/.lab
	@$(BIN)/sidestep lab

test: .venv/.dev
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Sidestep needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.lab: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[lab]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[lab,dev]'
	@touch $@ .venv/.lab
