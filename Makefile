# Each target installs what it needs into .venv. ARGS goes to its command: make demo ARGS=cat.jpg
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-models bench lint

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py $(ARGS)

test: .venv/test.installed .venv/examples.installed
	$(PYTEST) -m "not models and not huge" $(ARGS)

test-models: .venv/test.installed .venv/examples.installed .venv/test-torch.installed
	$(PYTEST) -m "models and not huge" $(ARGS)

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy tilewise

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra of pyproject.toml.
.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

# Two installs into one environment must not overlap.
.NOTPARALLEL:
