# Each target sets up what it needs in .venv and build/. CONTRIBUTING.md lists them.

PYTHON ?= python3
JOBS ?= $(shell nproc)
CCACHE := $(shell command -v ccache)
BIN := $(CURDIR)/.venv/bin
BUILD := build/dev
# Targets that use the virtual environment also take its cmake and ninja.
IN_VENV := PATH="$(BIN):$$PATH"
# scikit-build-core reads this.
export CMAKE_ARGS

.PHONY: build demo test test-debug test-huge bench lint

.venv/%.installed: requirements/%.txt requirements/demo.txt
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install -r $<
	touch $@

# $(call install,TESTS,BENCHMARKS) builds what has changed, and installs the package as editable.
install = $(IN_VENV) pip install -v --no-build-isolation --no-deps -e . -C build-dir=$(BUILD) \
  -C cmake.define.FAKEQUANT_TESTS=$(1) -C cmake.define.FAKEQUANT_BENCHMARKS=$(2) \
  $(if $(CCACHE),-C cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE))

build: .venv/demo.installed
	$(call install,OFF,OFF)

demo: build
	$(IN_VENV) python examples/digits.py

test: .venv/test.installed
	$(call install,ON,OFF)
	$(IN_VENV) ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --no-tests=error
	$(IN_VENV) pytest -q -n $(JOBS) --dist loadfile
	@$(IN_VENV) python -c 'import fakequant; print("Backends:", fakequant.backend_info())'

# Unoptimised code calls its inline functions, so this is where a misplaced AVX copy would crash.
test-debug:
	cmake -S . -B build/debug -DCMAKE_BUILD_TYPE=Debug -DFAKEQUANT_WERROR=ON -DFAKEQUANT_CUDA=OFF \
	  -DFAKEQUANT_EMULATOR=OFF
	cmake --build build/debug -j $(JOBS)
	ctest --test-dir build/debug -R nehalem --output-on-failure --no-tests=error

test-huge: .venv/test.installed build
	$(IN_VENV) pytest -m huge tests/python/huge/test_index.py tests/python/huge/test_sweep.py

bench: .venv/test.installed
	$(call install,OFF,ON)
	$(BUILD)/benchmarks/bench_cpu
	$(IN_VENV) python benchmarks/bench_paddle.py
	$(IN_VENV) python benchmarks/bench_peers.py
	$(IN_VENV) python benchmarks/bench_step.py

lint: .venv/test.installed
	git ls-files -z '*.h' '*.cc' '*.cu' | xargs -0 clang-format --dry-run --Werror
	$(IN_VENV) ruff format --check --exclude '*.md'
	$(IN_VENV) ruff check
	$(IN_VENV) mypy
	$(IN_VENV) cmake -S . -B build/lint -DPython_EXECUTABLE="$(BIN)/python" -DFAKEQUANT_PYTHON=ON \
	  -DFAKEQUANT_PADDLE=ON -DFAKEQUANT_BENCHMARKS=ON
	run-clang-tidy -p build/lint -j $(JOBS) -quiet -extra-arg=-Wno-unknown-warning-option \
	  '^$(CURDIR)/(core|funcs|kernels|ops|tests|benchmarks)/'

include gpu.mk
