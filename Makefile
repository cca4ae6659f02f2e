PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
FAKEQUANT_CUDA ?= OFF
FAKEQUANT_PADDLE ?= ON

.PHONY: build
build:
	mkdir -p build
	flock build/lock $(BIN)/pip install -q --no-build-isolation --no-deps -e . -C build-dir=build/python \
	  -C cmake.define.FAKEQUANT_CUDA=$(FAKEQUANT_CUDA) -C cmake.define.FAKEQUANT_PADDLE=$(FAKEQUANT_PADDLE) \
	  -C cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache

-include gpu.mk
