PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
CXX_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cuh' -o -name '*.cu' -o -name '*.hip' -o -name '*.cpp')

# Bytecode is written on first import and not at install, so the tests' many processes need it kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format

demo: $(INSTALLED)
	$(BIN)/attnkit demo

test: $(INSTALLED)
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard csrc/launcher/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
