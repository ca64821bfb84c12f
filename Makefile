# The python3 that comes with macOS is 3.9, so look for a newer one beside it.
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import tomllib' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
# An editable install copies the start-up hook, so a change to it needs a reinstall.
INSTALLED := pyproject.toml $(wildcard hook/*)

.PHONY: demo test lint

demo: .venv/.product
	$(BIN)/mlx_hyds demo

test: .venv/.tests
	$(BIN)/pytest -n auto

lint: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(or $(PYTHON),$(error mlx_hyds needs Python 3.11 or later. On a Mac: brew install python)) -m venv .venv

.venv/.product: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.tests: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/.product
