PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/attnkit demo

test: .venv/tritons .venv/transformers
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The kernels are also compiled with the oldest and the newest Triton, which exists only for Linux.
.venv/tritons: .venv/dev
	rm -rf $@ $@.new && mkdir $@.new
ifeq ($(shell uname),Linux)
	$(BIN)/pip install --quiet --no-deps --target $@.new/oldest 'triton==3.6.*'
	$(BIN)/pip install --quiet --no-deps --target $@.new/newest triton
endif
	mv $@.new $@

# The integration is also tested on the oldest transformers.
.venv/transformers: .venv/dev
	rm -rf $@ $@.new
	$(BIN)/pip install --quiet --no-warn-conflicts --target $@.new 'transformers==5.17.*'
	mv $@.new $@
