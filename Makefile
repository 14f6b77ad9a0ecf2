PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One BLAS thread for each test process: the processes already fill the cores. With worksteal a
# file's tests stay together, so what they share is made once.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: run lint test test-all bench

run: $(VENV)/.installed
	$(BIN)/irc run examples/stem.ir --verify

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPY_NUM_WORKERS=2 $(BIN)/mypy
	$(BIN)/lint-imports

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile irc again.
test: lint
	$(BIN)/python -m compileall -q irc
	$(PYTEST)

test-all: test
	$(PYTEST) -m slow

# make bench MODELS=folder BASELINE=vendor.json; add DOCS=1 to rewrite docs/reference/performance.md's figures,
# and ONLY="code recent" for some parts.
MODELS ?= examples
bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks "$(MODELS)" $(if $(BASELINE),--baseline "$(BASELINE)") $(if $(DOCS),--docs) $(if $(ONLY),--only $(ONLY))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
