PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 3
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
export TAG ?= v$(VERSION)
export REPOSITORY ?= localhost/sidestep
IMAGE ?= $(REPOSITORY):$(VERSION)
DIST ?= dist
# The first that works: a docker client may have no engine.
BUILDER ?= $(shell for tool in docker podman buildah; do $$tool info >/dev/null 2>&1 && echo $$tool && break; done)

.PHONY: demo lab test test-unit test-package test-ui test-nodes test-peers bench check-alerts lint generate check-generated image release-files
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
	$(or $(BUILDER),$(error found no docker, podman or buildah whose `info` command works)) build $(BUILD_FLAGS) --tag $(IMAGE) .

release-files: .venv/.dev
	$(BIN)/python -m scripts.release --tag="$$TAG" --repository="$$REPOSITORY" --source="$$SOURCE" "$(DIST)"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy scripts
	$(BIN)/lint-imports
	$(BIN)/python -m scripts.check_workflows

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Sidestep needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.lab: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[lab]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[lab,dev]'
	@touch $@ .venv/.lab
