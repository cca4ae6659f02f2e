# Each target sets up what it needs in .venv and build/. CONTRIBUTING.md lists them.

PYTHON ?= python3
CLANG ?= clang++
FUZZ_SECONDS ?= 120
JOBS ?= $(shell nproc)
CCACHE := $(shell command -v ccache)
BIN := $(CURDIR)/.venv/bin
BUILD := build/dev
# Targets that use the virtual environment also take its cmake and ninja.
IN_VENV := PATH="$(BIN):$$PATH"
CTEST := ctest -j $(JOBS) --output-on-failure --no-tests=error
# It asks for an older onnx than the tests have, and works with theirs.
PADDLE2ONNX := paddle2onnx==2.1.0
# scikit-build-core reads this.
export CMAKE_ARGS
MAKEFLAGS += --no-print-directory

.PHONY: build build-tests demo test test-cpp test-python test-debug test-asan test-tsan test-arm \
  test-fuzz test-install test-oldest-torch test-huge bench bench-engines bench-optimize \
  bench-gguf llama.cpp api lint lint-python lint-cpp

.venv/%.installed: requirements/%.txt requirements/demo.txt
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install -r $<
	$(if $(filter test,$*),"$(BIN)/pip" install --no-deps $(PADDLE2ONNX))
	touch $@

# $(call install,TESTS,BENCHMARKS) builds what has changed, and installs the package as editable.
install = $(IN_VENV) pip install -v --no-build-isolation --no-deps -e . -C build-dir=$(BUILD) \
  -C cmake.define.FAKEQUANT_TESTS=$(1) -C cmake.define.FAKEQUANT_BENCHMARKS=$(2) \
  $(if $(CCACHE),-C cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE))

build: .venv/demo.installed
	$(call install,OFF,OFF)

demo: build
	$(IN_VENV) python examples/digits.py

build-tests: .venv/test.installed
	$(call install,ON,OFF)

test: build-tests
	$(MAKE) test-cpp
	$(MAKE) test-python

# These two run what build-tests has built.
test-cpp:
	$(IN_VENV) $(CTEST) --test-dir $(BUILD)

# Each core has a worker, so the frameworks' own threads would only spin while they wait for one.
test-python:
	$(IN_VENV) OMP_NUM_THREADS=1 pytest -q -n $(JOBS) --dist loadfile --durations=10
	@$(IN_VENV) python -c 'import fakequant; print("Backends:", fakequant.backend_info())'

# $(call build_suite,FOLDER,OPTIONS) builds the library and its C++ suite for the CPU alone.
build_suite = cmake -S . -B $(1) -DFAKEQUANT_WERROR=ON -DFAKEQUANT_CUDA=OFF \
  -DFAKEQUANT_EMULATOR=OFF -DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) $(2) && \
  cmake --build $(1) -j $(JOBS)
UNOPTIMISED := -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-g1

# Unoptimised code calls its inline functions, so this is where a misplaced AVX copy would crash.
test-debug:
	$(call build_suite,build/debug,$(UNOPTIMISED))
	$(CTEST) --test-dir build/debug -R 'nehalem|example'

# With sanitizers, Clang takes two thirds of GCC's time, and -O1 would take six times that of -O0.
test-asan: SANITIZE := address,undefined
test-tsan: SANITIZE := thread
test-asan test-tsan: test-%:
	$(call build_suite,build/$*,$(UNOPTIMISED) -DCMAKE_CXX_COMPILER=$(CLANG) \
	  -DFAKEQUANT_SANITIZE=$(SANITIZE))
	$(CTEST) --test-dir build/$* -R sanitized

# Needs Debian's g++-aarch64-linux-gnu and qemu-user, which cannot start a thread after a fork.
test-arm:
	$(call build_suite,build/arm,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DFAKEQUANT_GTEST_SOURCE=$(GTEST_SOURCE))
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/tests/cpp/fakequant_tests --gtest_brief=1 \
	  --gtest_filter='-*AfterFork:*/avx*:*/cuda.*:*/hip.*'

FUZZ_SEEDS := 'e5m3b15_ieee:block=(8,4),scale_format=float16' mxfp4:block=2x3,scale_rule=even \
  uint4_narrow:axis=-1,symmetric=false,rounding=up int8:axis=out,block=-1,arithmetic=paddle nvfp4 \
  'codebook(-1,+0.5,2e3):block=8,scale_rule=signed' q4_0 ternary
test-fuzz:
	mkdir -p build/fuzz/corpus
	for seed in $(FUZZ_SEEDS); do echo "$$seed" > "build/fuzz/corpus/$$seed"; done
	$(CLANG) -std=c++17 -O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -I. \
	  -Iinclude tests/cpp/fuzz_scheme.cc core/format.cc core/s*.cc core/text.cc -o build/fuzz/run
	cd build/fuzz && ./run -max_total_time=$(FUZZ_SECONDS) -max_len=1100 corpus

test-install: .venv/test.installed
	CMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) "$(BIN)/pytest" -m huge tests/python/huge/test_install.py

# The oldest PyTorch that pyproject.toml allows, with what it needs, goes before that of .venv.
OLDEST_TORCH := $(shell sed -n 's/^torch = ."torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)
TORCH_TESTS ?= $(addprefix tests/python/,tensors/test_gradients.py tensors/test_layouts.py \
  tensors/test_unusual_inputs.py pytorch layers model export/test_onnx.py export/test_packed_models.py)
# It has no LinearCrossEntropyLoss, and two limits that docs/prepare.md gives.
NEEDS_NEWER_TORCH := a_loss_that_reads or recomputed_and_compiled_calls_equal_plain_ones or \
  (a_recomputed_block_compiles_whole and learned)
build/torch-%/installed: | .venv/test.installed
	"$(BIN)/pip" install --upgrade --no-compile --target $(@D) 'torch==$*.*'
	touch $@

test-oldest-torch: build build/torch-$(OLDEST_TORCH)/installed
	$(IN_VENV) OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/build/torch-$(OLDEST_TORCH)" \
	  pytest -q -n $(JOBS) --dist loadfile $(TORCH_TESTS) \
	  -k 'not ($(NEEDS_NEWER_TORCH))'

test-huge: .venv/test.installed build
	$(IN_VENV) pytest -m huge tests/python/huge/test_index.py tests/python/huge/test_sweep.py

bench: .venv/test.installed
	$(call install,OFF,ON)
	$(BUILD)/benchmarks/bench_cpu
	$(BUILD)/benchmarks/bench_evenness
	$(BUILD)/benchmarks/bench_inline
	$(IN_VENV) python benchmarks/bench_peers.py --chart docs/speed.png
	set -e; for name in paddle step calls calibration analyze; do \
	  $(IN_VENV) python benchmarks/bench_$$name.py; done

# It downloads three pretrained models.
bench-engines: .venv/test.installed .venv/engines.installed build
	$(IN_VENV) python benchmarks/bench_engines.py $(ENGINES_ARGS)

# llm-compressor pins its own torch and transformers.
build/llm-compressor/installed: requirements/llm-compressor.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -r $<
	touch $@

bench-optimize: .venv/test.installed build/llm-compressor/installed build
	$(IN_VENV) python benchmarks/bench_optimize.py "$(WIKITEXT)" \
	  --peer build/llm-compressor/bin/python $(OPTIMIZE_ARGS)

# The oracle of the GGUF tests, from conda-forge. It needs micromamba.
llama.cpp: build/llama.cpp/bin/llama-perplexity
build/llama.cpp/bin/llama-perplexity:
	micromamba create -y -q -p "$(CURDIR)/build/llama.cpp" -c conda-forge 'llama.cpp=*=cpu*'

bench-gguf: .venv/test.installed llama.cpp build
	$(IN_VENV) python benchmarks/bench_gguf.py "$(WIKITEXT)" build/llama.cpp/bin

# Paddle runs ldd when it is imported.
api: .venv/test.installed build
	$(IN_VENV) PDOC_ALLOW_EXEC=1 pdoc -d google -o build/api \
	  fakequant fakequant.torch fakequant.paddle

lint: lint-python lint-cpp

lint-python: .venv/test.installed
	$(IN_VENV) ruff format --check --exclude '*.md'
	$(IN_VENV) ruff check
	$(IN_VENV) mypy

lint-cpp: .venv/test.installed
	git ls-files -z '*.h' '*.cc' '*.cu' | xargs -0 clang-format --dry-run --Werror
	$(IN_VENV) cmake -S . -B build/lint -DPython_EXECUTABLE="$(BIN)/python" -DFAKEQUANT_PYTHON=ON \
	  -DFAKEQUANT_PADDLE=ON -DFAKEQUANT_BENCHMARKS=ON
	run-clang-tidy -p build/lint -j $(JOBS) -quiet -extra-arg=-Wno-unknown-warning-option \
	  '^$(CURDIR)/(core|funcs|kernels|ops|tests|benchmarks)/'

include gpu.mk
