PYTHON ?= python3
# The Kubernetes minor version that the tests run against.
KUBERNETES ?= 1.34
BIN := .venv/bin
# Allow bytecode caching, as for an installed package. Otherwise every command that a test or benchmark starts takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-kind fuzz lint format manifests bench clean

demo: .venv/.synced
	@$(BIN)/podwright demo

# More workers than a small machine has cores, since many tests wait for a Lease or a timeout.
test: lint
	$(BIN)/pytest --numprocesses 4 --dist loadfile --kubernetes $(KUBERNETES) $(ARGS)

# The end-to-end suite, with Docker or Podman. `ARGS=--help` lists its options.
test-kind: .venv/.synced
	$(BIN)/python -m tests.e2e.runner $(ARGS)

fuzz: fuzz-review fuzz-quantity fuzz-config

fuzz-%: .venv/.synced
	$(BIN)/uv pip install --quiet --python $(BIN)/python atheris
	$(BIN)/python -m tests.fuzz $* -max_total_time=300 $(ARGS)

lint: .venv/.synced
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.synced
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

manifests: .venv/.synced
	$(BIN)/python -m manifests.generate

bench: .venv/.synced
	$(BIN)/python -m bench.image_python $(ARGS)

clean:
	rm -rf .venv dist .*_cache .hypothesis

.venv/.synced: pyproject.toml uv.lock
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/python -m pip install --quiet uv; }
	$(BIN)/uv sync --quiet --locked --inexact --extra dev --python $(BIN)/python
	@touch $@
