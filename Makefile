PYTHON ?= python3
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
	$(PYTHON) -m venv .venv

.venv/.product: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.tests: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/.product
