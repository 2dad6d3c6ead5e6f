# Each target makes .venv, and installs and builds what it needs.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/dev
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# The tests start many processes, and each would otherwise compile torch's modules anew.
unexport PYTHONDONTWRITEBYTECODE

ifeq ($(shell command -v uv),)
INSTALL := $(BIN)/python -m pip install
else
INSTALL := uv pip install --python $(BIN)/python
endif

CXX_FILES = $(wildcard $(shell git ls-files --cached --others --exclude-standard '*.h' '*.cpp' '*.cu'))

.PHONY: build demo demo-build demo-gpu test test-rules test-sass test-vllm test-sglang lint lint-quick format bench clean

$(VENV)/installed: requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --requirement requirements-dev.txt
	touch $@

build: $(VENV)/installed
	@test -d $(BUILD) || echo 'Compiling samedraw, which takes a few minutes the first time'
	$(INSTALL) --quiet --no-build-isolation --no-deps --force-reinstall --editable . \
		--config-settings build-dir=$(BUILD) --config-settings cmake.define.SAMEDRAW_TESTS=ON

# Only what the demo runs, and not installed, so that nothing else takes it for a full build.
demo-build: $(VENV)/installed
	cmake -S . -B build/demo -G Ninja -DPython_EXECUTABLE=$(BIN)/python -DSAMEDRAW_PYTHON=ON \
		-DSAMEDRAW_CUDA=OFF -DSAMEDRAW_QUICK_BUILD=ON --log-level=WARNING
	cmake --build build/demo --target _C
	rm -rf build/demo/samedraw && cp -r bindings/python/samedraw build/demo
	cmake --install build/demo --component python --prefix $(abspath build/demo)

demo: $(if $(wildcard $(BUILD)),build,demo-build)
	PYTHONPATH=$(if $(wildcard $(BUILD)),,build/demo) $(BIN)/python examples/demo.py

demo-gpu: build
	$(BIN)/python examples/gpu_demo.py $(MODEL)

test: build
	cmake --build $(BUILD)
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel 2
	$(BIN)/python -m pytest --numprocesses 2

# The quick loop for a change to a rule. With -S, Python passes over what `build` installed.
RULE_TESTS ?= tests/sampling tests/runner/test_golden.py
test-rules: demo-build
	PYTHONPATH=build/demo:$$(echo $(VENV)/lib/python*/site-packages) $(BIN)/python -S -m pytest -q $(RULE_TESTS)

# The part of `test` that runs the machine code. It fails, and says why, where that cannot run.
test-sass: build
	@! grep . $(BUILD)/tests/cuda/sass/missing.txt
	cmake --build $(BUILD) --target sass_test sass_backend
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel 2 -R '^Sass[.]'
	SAMEDRAW_BUILD_DIR=$(BUILD) $(BIN)/python -m pytest tests/cuda -k 'sass or machine_code'

test-vllm:
	PYTHON=$(PYTHON) ci/vllm $(PARTS)

test-sglang:
	PYTHON=$(PYTHON) ci/sglang $(PARTS)

lint: lint-quick build
	$(BIN)/python ci/tidy.py $(BUILD)

# All of `lint` that needs no build.
lint-quick: $(VENV)/installed
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python ci/write_reference.py --check

format: $(VENV)/installed
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	$(BIN)/python ci/write_reference.py

bench: build
	$(BIN)/samedraw bench

clean:
	rm -rf build
