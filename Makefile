PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 3
IMAGE ?= localhost/sidestep:0.1.0

.PHONY: demo lab test test-unit test-package test-ui test-nodes test-peers bench check-alerts lint generate check-generated image
demo: .venv/.lab
	@$(BIN)/sidestep demo

lab: .venv/.lab
	@$(BIN)/sidestep lab

test: .venv/.dev
	$(BIN)/pytest -q -n $(WORKERS) --dist loadfile

test-unit: .venv/.dev
	$(BIN)/pytest -q -n 2 tests/unit

test-package: .venv/.dev
	$(BIN)/pytest -q tests/package

# Needs `chromium` on PATH, or its path in CHROMIUM.
test-ui: .venv/.dev
	$(BIN)/pytest -q tests/ui

# Installs Airflow, KubeSpawner and Dagster from PyPI into the user's cache.
test-peers: .venv/.dev
	$(BIN)/python -m tests.peers

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(BENCH)

# These two fetch Debian packages into the user's cache; the kubelets also need root.
test-nodes: check-alerts
	$(BIN)/python -m tests.nodes

check-alerts: .venv/.dev
	$(BIN)/python -m scripts.check_alerts

generate: .venv/.dev
	$(BIN)/python -m scripts.generate

check-generated: .venv/.dev
	$(BIN)/python -m scripts.generate --check

image:
	docker build --tag $(IMAGE) .

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy scripts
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
