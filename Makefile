# Every target installs what it needs into $(VENV). PYTHON is the interpreter that creates it.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
SANITIZERS ?= address,undefined
FUZZ_SECONDS ?= 300
BUILD := build/editable
export PATH := $(abspath $(VENV))/bin:$(PATH)
SHELL := /bin/bash

PIP := $(VENV)/bin/python -m pip
CPP_FILES = $(shell find csrc tests examples -name '*.cpp' -o -name '*.h')
INSTALL = $(PIP) install --quiet --no-build-isolation --editable . -Cbuild-dir=$(BUILD)
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DTRTCORE_TESTS=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python
SANITIZE = -g1 -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=all -fsanitize=
FUZZ_LIMITS = -max_total_time=$(FUZZ_SECONDS) -timeout=20 -rss_limit_mb=2048 -artifact_prefix=build/fuzz/
comma := ,
SANITIZED = build/$(subst $(comma),-,$(SANITIZERS))

CTEST = ctest --output-on-failure --progress --parallel $(JOBS) --test-dir
PYTEST = pytest --numprocesses $(JOBS) --dist worksteal
# The files of tests/python that `make check` runs. Keep them to two minutes on two cores, and free of downloads.
QUICK = admission calls compat compile dynamo fast_form_layers files fusion ops_indexing \
	ops_pointwise ops_views partitioning precision probe released_files state state_in_python structure \
	torchscript verify workaround_layers

.PHONY: demo check test lint tidy sanitize fuzz format wheel test-build googletest classic-bindings

demo: $(VENV)/group-build $(VENV)/group-demo
	$(INSTALL)
	python examples/demo.py

# For each change. CI runs `make test`.
check: lint
	$(CTEST) $(BUILD)
	$(PYTEST) $(QUICK:%=tests/python/test_%.py)

# Only a GPU needs the second run of pytest. Without one, the first has those tests too.
test: lint tidy sanitize $(VENV)/triton-server classic-bindings
	$(CTEST) $(BUILD)
	$(PYTEST) --durations 10
	if python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then pytest --tf32; fi

lint: test-build
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(CPP_FILES)
	lint-imports
	python tools/core_stub.py --check
	mypy

# Checks each source file that this build compiles.
tidy: test-build
	grep -oP '"file": "\K$(CURDIR)/(csrc|tests)/[^"]+' $(BUILD)/compile_commands.json | sort -u \
		| xargs -d '\n' -P $(JOBS) -n 1 clang-tidy --quiet -p $(BUILD)

# The C++ tests that need no Python, unoptimised, which halves the time of compiling. The sanitizers of g++ 12 cannot
# start where addresses are widely randomised, as on recent kernels, so that is turned off where the system allows it.
sanitize: $(VENV)/group-build googletest
	$(CONFIGURE) -B $(SANITIZED) -DCMAKE_CXX_FLAGS='$(SANITIZE)$(SANITIZERS)'
	cmake --build $(SANITIZED) --parallel $(JOBS) --target trtcore_tests stream_tests
	$$(setarch -R true && echo setarch -R) $(CTEST) $(SANITIZED) -E '^Drivers'

# Needs Clang with its runtimes (on Debian, clang and libclang-rt-dev). Findings land in build/fuzz.
fuzz: test-build $(VENV)/group-fuzz
	$(CONFIGURE) -B build/fuzz -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS='-O1 $(SANITIZE)address,undefined,fuzzer-no-link'
	cmake --build build/fuzz --target fuzz_parsers
	build/fuzz/tests/cpp/fuzz_parsers $(FUZZ_LIMITS) -dict=tests/fuzz/parsers.dict
	python tests/fuzz/files.py $(FUZZ_LIMITS)

format: test-build
	python tools/core_stub.py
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

# The wheel that holds the server requires NumPy 1, so it goes into a folder of its own, without its dependencies.
$(VENV)/triton-server: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PIP) install --quiet --no-deps --upgrade --target $@ --group triton-server
	touch $@

# For tests/python/test_classic.py: the Python bindings of classic TensorRT, each release in a folder of its own.
classic-bindings: $(addprefix build/classic-bindings/,10.3 10.14 10.16 11)

build/classic-bindings/%: | $(VENV)/pyvenv.cfg
	$(PIP) install --quiet --no-deps --only-binary :all: --target $@ \
		'tensorrt-cu$(if $(filter 11,$*),13,12)-bindings==$*.*' || echo "The tests of TensorRT $* will be skipped."

$(VENV)/group-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(PIP) install --quiet --group $*
	touch $@
