# Every target installs what it needs into $(VENV). PYTHON is the interpreter that creates it.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
BUILD := build/editable
export PATH := $(abspath $(VENV))/bin:$(PATH)
SHELL := /bin/bash

PIP := $(VENV)/bin/python -m pip
CPP_FILES = $(shell find csrc tests examples -name '*.cpp' -o -name '*.h')
INSTALL = $(PIP) install --quiet --no-build-isolation --editable . -Cbuild-dir=$(BUILD)

.PHONY: demo test lint tidy format wheel test-build googletest

demo: $(VENV)/group-build $(VENV)/group-demo
	$(INSTALL)
	python examples/demo.py

test: lint tidy
	ctest --test-dir $(BUILD) --output-on-failure --progress
	pytest --numprocesses $(JOBS) --dist worksteal
	pytest --tf32

lint: test-build
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(CPP_FILES)
	mypy

# Checks each source file that this build compiles.
tidy: test-build
	grep -oP '"file": "\K$(CURDIR)/(csrc|tests)/[^"]+' $(BUILD)/compile_commands.json | sort -u \
		| xargs -d '\n' -P $(JOBS) -n 1 clang-tidy --quiet -p $(BUILD)

format: $(VENV)/group-test
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CPP_FILES)

wheel: $(VENV)/group-build
	$(PIP) wheel --no-build-isolation --no-deps --wheel-dir dist .

test-build: $(VENV)/group-build $(VENV)/group-demo $(VENV)/group-test googletest
	$(INSTALL) -Ccmake.define.TRTCORE_TESTS=ON

# The system's GoogleTest, else Debian's where it can be installed; failing both, CMake downloads it.
googletest:
	@test -d /usr/include/gtest || ! command -v apt-get >/dev/null || \
		{ as_root=$$(test "$$(id -u)" = 0 || echo sudo -n); \
		  $$as_root apt-get update -qq && $$as_root apt-get install -qq --yes libgtest-dev; } || \
		echo "apt-get did not install GoogleTest, so CMake will download it."

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet 'pip>=25.1'

$(VENV)/group-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PIP) install --quiet --group $*
	touch $@
