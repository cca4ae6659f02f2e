#!/usr/bin/env bash
# Checks and times the CUDA backend on a GPU, with no network and no make.
#
#   tests/gpu/check.sh [STAGE...]     With no stage, all of them. Each builds what it lacks.
#
# Each stage is cut off after five minutes. A later one runs even if an earlier one has failed.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
build=$PWD/build/gpu-check
stages=(build functors torch compile memcheck racecheck bench peers)
limit=300

stop() {
  echo "gpu-check: $*" >&2
  exit 1
}

for name in "$@"; do
  [[ " ${stages[*]} " == *" $name "* ]] || stop "there is no stage '$name'. Choose from: ${stages[*]}"
done
(($#)) || set -- "${stages[@]}"

# In third_party/, where `make gpu-deps` copies them, or else where Debian has them.
source_of() {
  for folder in "$PWD/third_party/$1" "$2"; do
    [[ -d $folder/$3 ]] && echo "$folder" && return
  done
  stop "$1 was not found. Install libeigen3-dev and libgtest-dev, or run 'make gpu-deps' where" \
    "they are and copy third_party/ here."
}
eigen=$(source_of eigen /usr/include/eigen3 Eigen)
googletest=$(source_of googletest /usr/src/googletest/googletest src)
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
  --config-settings cmake.define.FAKEQUANT_EIGEN_DIR="$eigen" \
  --config-settings cmake.define.FAKEQUANT_GTEST_SOURCE="$googletest"
echo "gpu-check: built after $SECONDS s"
[[ $* != build ]] || exit 0

export PYTHONPATH=$build/site FAKEQUANT_TEST_REQUIRE=cuda
suite=("$build/cmake/tests/cpp/fakequant_tests" --gtest_brief=1)
"${suite[@]}" --gtest_filter='Functors/cuda.CastOverflows' ||
  stop "everything is built, but no CUDA device works here, so no kernel was run."

sanitize() {
  local tool=$1 filter
  shift
  printf -v filter 'Functors/cuda.%s:' "$@"
  timeout $limit compute-sanitizer --tool "$tool" --error-exitcode 1 "${suite[@]}" --sanitized \
    --gtest_filter="$filter"
}

stage() {
  case $1 in
    functors) timeout $((limit - 30)) "${suite[@]}" --gtest_filter='Functors/cuda.*' &&
      timeout 30 "$build/cmake/tests/cpp/kit/fakequant_kit_cuda_test" --gtest_brief=1 ;;
    torch) timeout $limit "$python" tests/gpu/check_torch.py Tensors Layers ;;
    compile) timeout $limit "$python" tests/gpu/check_torch.py Compiled ;;
    memcheck) sanitize memcheck '*LaunchShape*' '*UsualJobs*' '*VectorWidth' '*Mask*' 'Observers*' \
      'Range*' 'Histogram*' 'AbsPercentile*' ;;
    racecheck) sanitize racecheck '*LaunchShapeMatchesTheBaseline' '*UsualJobs*' 'HistogramsCount*' ;;
    bench) timeout $limit "$python" benchmarks/bench_gpu.py ;;
    peers) timeout $limit "$python" benchmarks/bench_gpu.py --peers ;;
  esac
}

failed=()
for name in "$@"; do
  echo "gpu-check: $name, at $SECONDS s"
  stage "$name" || failed+=("$name")
done
((${#failed[@]} == 0)) || stop "failed or timed out: ${failed[*]}"
echo "gpu-check: passed in $SECONDS s"
