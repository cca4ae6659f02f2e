#!/usr/bin/env bash
# `make gpu-check`: builds with no network, then checks and times the CUDA backend on a GPU.
# Every check runs even if an earlier one fails.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
build=$PWD/build/gpu-check

stop() {
  echo "gpu-check: $*" >&2
  exit 1
}

[[ -d third_party/eigen && -d third_party/googletest ]] ||
  stop "third_party/ is empty. Run 'make gpu-deps' where Eigen and GoogleTest are, and copy it here."
command -v nvcc >/dev/null || stop "nvcc is not on PATH."
"$python" -c "import nanobind, scikit_build_core, torch" ||
  stop "$python needs nanobind, scikit-build-core and PyTorch."

# Only this GPU's code is compiled.
capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | head -1) || true
[[ $capability =~ ^[0-9]+\.[0-9]$ ]] || capability=9.0

# One build gives the Python package and the test executable. Nothing is installed outside it.
CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(nproc)} "$python" -m pip install . --quiet --no-index \
  --no-deps --no-build-isolation --upgrade --target "$build/site" \
  --config-settings build-dir="$build/cmake" \
  --config-settings cmake.define.FAKEQUANT_PADDLE=OFF \
  --config-settings cmake.define.FAKEQUANT_CUDA=ON \
  --config-settings cmake.define.CMAKE_CUDA_ARCHITECTURES="${capability/./}-real" \
  --config-settings cmake.define.FAKEQUANT_TESTS=ON \
  --config-settings cmake.define.FAKEQUANT_EMULATOR=OFF \
  --config-settings cmake.define.FAKEQUANT_EIGEN_DIR="$PWD/third_party/eigen" \
  --config-settings cmake.define.FAKEQUANT_GTEST_SOURCE="$PWD/third_party/googletest"
echo "gpu-check: built after $SECONDS s"

export PYTHONPATH=$build/site FAKEQUANT_TEST_REQUIRE=cuda
suite=("$build/cmake/tests/cpp/fakequant_tests" --gtest_brief=1)
"${suite[@]}" --gtest_filter='Functors/cuda.CastOverflows' ||
  stop "everything is built, but no CUDA device works here, so no kernel was run."

failed=()
check() {
  local name=$1 seconds=$2
  shift 2
  echo "gpu-check: $name, at $SECONDS s"
  timeout "$seconds" "$@" || failed+=("$name")
}

sanitize() {
  check "$1" 60 compute-sanitizer --tool "$1" --error-exitcode 1 "${suite[@]}" --sanitized \
    --gtest_filter="$2"
}

check "bit for bit" 90 "${suite[@]}" --gtest_filter='Functors/cuda.*'
check "a user's kernels" 30 "$build/cmake/tests/cpp/kit/fakequant_kit_cuda_test" --gtest_brief=1
check "PyTorch" 45 "$python" tests/gpu/check_torch.py
sanitize memcheck 'Functors/cuda.*LaunchShape*:Functors/cuda.*VectorWidth:Functors/cuda.Range*:Functors/cuda.Histogram*:Functors/cuda.AbsPercentile*'
sanitize racecheck 'Functors/cuda.SlowEveryLaunchShapeMatchesTheBaseline:Functors/cuda.HistogramsCount*'
check "benchmark" 150 "$python" benchmarks/bench_gpu.py

((${#failed[@]} == 0)) || stop "failed or timed out: ${failed[*]}"
echo "gpu-check: passed in $SECONDS s"
