PYTHON ?= python3
VENV ?= .venv
# Extra pip requirements, such as torch==2.11.0, and the arguments of pytest.
REQUIREMENTS ?=
TESTS ?=
BIN := $(VENV)/bin

.PHONY: demo test test-unit check benchmark screenshots

demo: $(VENV)/installed
	$(BIN)/gpumon demo

test: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --dist loadgroup $(TESTS)

test-unit: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --timeout 60 tests/unit

check: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/installed-dev
	$(BIN)/pip install --quiet traceml-ai wandb
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/steps.py growth --variants gpumon,isfinite
	for name in floor commands attach explain cluster kills dashboard; do $(BIN)/python benchmarks/$$name.py || exit; done

screenshots: $(VENV)/installed
	$(BIN)/python screenshots/make.py

# Inside the checkout, pyenv offers only the version in .python-version. Without that version, use the default one.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV) || (cd / && $(PYTHON) -m venv "$(abspath $(VENV))")
	$(BIN)/pip install --quiet numpy $(REQUIREMENTS) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet $(REQUIREMENTS) --editable '.[dev]'
	touch $@
