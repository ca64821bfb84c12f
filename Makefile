# torch, which the tests need, has no wheel past Python 3.14, and macOS's own python3 is 3.9.
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python3.14; do \
	$$python -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null \
	&& echo $$python && break; done)
BIN := .venv/bin
# An editable install copies the start-up hook, so a change to it needs a reinstall.
INSTALLED := pyproject.toml $(wildcard hook/*.*)
# A worker runs neighbouring tests, which share fixtures, and then takes over some of another's.
PYTEST := $(BIN)/pytest -n auto --dist worksteal

.PHONY: demo quick test lint

demo: .venv/.product
	$(BIN)/mlx_hyds demo

quick: .venv/.tests
	$(PYTEST) -m "not slow" --durations 5 --durations-min 3

test: .venv/.tests
	$(PYTEST)

lint: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo --no-cache
	$(BIN)/mypy

# Without a suitable Python, uv fetches one.
$(BIN)/pip:
ifneq ($(PYTHON),)
	$(PYTHON) -m venv .venv
else
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet uv
	build/uv/bin/uv venv --allow-existing --seed --python 3.13 .venv
endif

.venv/.product: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.tests: $(INSTALLED) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/.product
