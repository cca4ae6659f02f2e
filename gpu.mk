# The GPU backends' targets. docs/gpu.md describes them.

GPU_CMAKE = -DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE) -DCMAKE_CUDA_COMPILER_LAUNCHER=$(CCACHE)

GPU_COMPILE_DIR ?= build/all
GPU_INSPECTED ?= sm_75 sm_80 sm_90 sm_100 sm_120 gfx90a gfx1030
DISASSEMBLERS := build/disassemblers
# Where Debian's libeigen3-dev and libgtest-dev put their sources.
EIGEN_SOURCE ?= /usr/include/eigen3
GTEST_SOURCE ?= /usr/src/googletest/googletest

.PHONY: gpu-compile gpu-inspect gpu-deps gpu-check

gpu-compile:
	cmake -S . -B $(GPU_COMPILE_DIR) $(GPU_CMAKE) -DFAKEQUANT_WERROR=ON -DFAKEQUANT_REQUIRE_ALL=ON \
	  -DFAKEQUANT_CUDA=ON -DFAKEQUANT_HIP=ON
	cmake --build $(GPU_COMPILE_DIR) -j $(JOBS) --target fakequant
	$(MAKE) gpu-inspect

# Reads the machine code of a library that was built with both backends.
gpu-inspect:
	(command -v cuobjdump && command -v nvdisasm) || test -d $(DISASSEMBLERS) || \
	  $(PYTHON) -m pip install -q --target $(DISASSEMBLERS) -r tests/gpu/requirements.txt
	PATH="$$PATH:$(abspath $(DISASSEMBLERS))/nvidia/cu13/bin" $(PYTHON) tests/gpu/check_kernels.py \
	  $(GPU_COMPILE_DIR)/libfakequant.so $(GPU_INSPECTED)

gpu-deps:
	@test -d $(EIGEN_SOURCE)/Eigen -a -d $(GTEST_SOURCE)/src || { echo "Install libeigen3-dev and" \
	  "libgtest-dev, or set EIGEN_SOURCE and GTEST_SOURCE to their sources."; exit 1; }
	mkdir -p third_party/eigen third_party/googletest
	cp -RL $(EIGEN_SOURCE)/Eigen third_party/eigen
	cp -RL $(GTEST_SOURCE)/include $(GTEST_SOURCE)/src third_party/googletest

gpu-check:
	PYTHON=$(PYTHON) JOBS=$(JOBS) tests/gpu/check.sh $(STAGE)
