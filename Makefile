PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo docs lint quick test

demo: .venv/installed
	$(BIN)/acatool run --data digits

docs: .venv/installed
	$(BIN)/python docs/generate.py $(GENERATE)
	$(BIN)/sphinx-build --quiet --fail-on-warning --nitpicky --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: .venv/installed
	$(PYTEST) --quiet -m "not slow"

# Here a reference page that is out of date is an error, and is not written again.
test: GENERATE := --check
test: lint docs
	$(PYTEST)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
