#pragma once

// The part of the CUDA runtime, or with FAKEQUANT_USE_HIP of HIP's, that the backend and the tests
// use. Work runs as it is queued, unless its stream is capturing a graph.

#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "tests/emulator/emulator.h"

// NOLINTBEGIN(readability-identifier-naming): the runtimes' names

#ifdef FAKEQUANT_USE_HIP
#define EMULATED(name) hip##name
#else
#define EMULATED(name) cuda##name
#endif

struct dim3 {
  explicit dim3(unsigned count) : x(count) {}
  unsigned x;
};

namespace fakequant::emulator {

enum class Error { kNone, kNoSuchDevice, kRefused };

inline Error last_error = Error::kNone;

inline Error Raise(Error error) { return last_error = error; }

using Graph = std::vector<std::function<void()>>;

struct Stream {
  std::unique_ptr<Graph> capture;
};

inline Error Queue(Stream* stream, std::function<void()> work) {
  if (stream != nullptr && stream->capture) {
    stream->capture->push_back(std::move(work));
  } else {
    work();
  }
  return Error::kNone;
}

template <typename... Parameters>
Error QueueKernel(void (*kernel)(Parameters...), const Grid& grid, Stream* stream,
                  const Parameters&... arguments) {
  if (static_cast<int>(machine.launches.size()) == machine.refused_launch) {
    return Raise(Error::kRefused);
  }
  machine.launches.push_back({reinterpret_cast<void*>(kernel), machine.device, stream, grid});
  return Queue(stream, [=] { RunGrid(grid, [&] { kernel(arguments...); }); });
}

template <typename... Parameters, size_t... kIndex>
Error QueueKernel(void (*kernel)(Parameters...), const Grid& grid, Stream* stream, void** addresses,
                  std::index_sequence<kIndex...> /*indices*/) {
  return QueueKernel(kernel, grid, stream, *static_cast<Parameters*>(addresses[kIndex])...);
}

// Each runtime's names are declared here, and made global below.
namespace runtime {

using EMULATED(Error_t) = Error;
using EMULATED(Stream_t) = Stream*;
using EMULATED(Graph_t) = Graph*;
using EMULATED(GraphExec_t) = Graph*;

constexpr Error EMULATED(Success) = Error::kNone;
constexpr int EMULATED(MemcpyDefault) = 0;
constexpr int EMULATED(StreamNonBlocking) = 0;
constexpr int EMULATED(StreamCaptureModeGlobal) = 0;

#ifdef FAKEQUANT_USE_HIP
template <typename... Parameters>
void hipLaunchKernelGGL(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                        Stream* stream, Parameters... arguments) {
  QueueKernel(kernel, {grid.x, block.x, shared_bytes, 64}, stream, arguments...);
}
#else
template <typename... Parameters>
Error cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** addresses,
                       size_t shared_bytes, Stream* stream) {
  return QueueKernel(kernel, {grid.x, block.x, shared_bytes, 32}, stream, addresses,
                     std::index_sequence_for<Parameters...>());
}
#endif

inline Error EMULATED(GetLastError)() { return std::exchange(last_error, Error::kNone); }

inline const char* EMULATED(GetErrorString)(Error error) {
  return error == Error::kNoSuchDevice ? "no such device" : "the emulator was told to refuse";
}

inline Error EMULATED(GetDeviceCount)(int* count) {
  *count = Machine::kDevices;
  return Error::kNone;
}

inline Error EMULATED(GetDevice)(int* device) {
  *device = machine.device;
  return Error::kNone;
}

inline Error EMULATED(SetDevice)(int device) {
  if (device < 0 || device >= Machine::kDevices) return Raise(Error::kNoSuchDevice);
  machine.device = device;
  machine.has_current = machine.has_context[device] = true;
  return Error::kNone;
}

#ifndef FAKEQUANT_USE_HIP
constexpr int cudaEnableDefault = 0;

// A context is the address of its device's entry in `has_context`.
inline Error cudaGetDriverEntryPoint(const char* name, void** address, int /*flags*/) {
  int (*const get)(void**) = [](void** context) {
    *context = machine.has_current ? &machine.has_context[machine.device] : nullptr;
    return 0;
  };
  int (*const set)(void*) = [](void* context) {
    machine.has_current = context != nullptr;
    machine.device = machine.has_current
                         ? static_cast<int>(static_cast<bool*>(context) - machine.has_context)
                         : 0;
    return 0;
  };
  const bool gets = std::strcmp(name, "cuCtxGetCurrent") == 0;
  *address = gets ? reinterpret_cast<void*>(get) : reinterpret_cast<void*>(set);
  return Error::kNone;
}
#endif

inline Error EMULATED(StreamCreateWithFlags)(Stream** stream, int /*flags*/) {
  *stream = new Stream;
  return Error::kNone;
}

inline Error EMULATED(StreamDestroy)(Stream* stream) {
  delete stream;
  return Error::kNone;
}

inline Error EMULATED(StreamSynchronize)(Stream* stream) {
  return stream->capture ? Raise(Error::kRefused) : Error::kNone;
}

// Exactly as many bytes as were asked for, so that AddressSanitizer sees the least overrun.
inline Error EMULATED(MallocAsync)(void** memory, size_t bytes, Stream* /*stream*/) {
  *memory = std::malloc(bytes);
  return Error::kNone;
}

inline Error EMULATED(FreeAsync)(void* memory, Stream* stream) {
  // A graph that captures this keeps the memory for as long as it lives.
  return Queue(stream, [owner = std::shared_ptr<void>(memory, std::free)] {});
}

inline Error EMULATED(MemsetAsync)(void* memory, int value, size_t bytes, Stream* stream) {
  return Queue(stream, [=] { std::memset(memory, value, bytes); });
}

inline Error EMULATED(MemcpyAsync)(void* to, const void* from, size_t bytes, int /*kind*/,
                                   Stream* stream) {
  return Queue(stream, [=] { std::memcpy(to, from, bytes); });
}

inline Error EMULATED(StreamBeginCapture)(Stream* stream, int /*mode*/) {
  stream->capture = std::make_unique<Graph>();
  return Error::kNone;
}

inline Error EMULATED(StreamEndCapture)(Stream* stream, Graph** graph) {
  *graph = stream->capture.release();
  return Error::kNone;
}

inline Error EMULATED(GraphInstantiateWithFlags)(Graph** executable, Graph* graph, int /*flags*/) {
  *executable = new Graph(*graph);
  return Error::kNone;
}

inline Error EMULATED(GraphLaunch)(Graph* executable, Stream* stream) {
  for (const auto& work : *executable) Queue(stream, work);
  return Error::kNone;
}

inline Error EMULATED(GraphDestroy)(Graph* graph) {
  delete graph;
  return Error::kNone;
}

inline Error EMULATED(GraphExecDestroy)(Graph* graph) { return EMULATED(GraphDestroy)(graph); }

}  // namespace runtime
}  // namespace fakequant::emulator

using namespace fakequant::emulator::runtime;  // NOLINT(google-*): as the real ones are

// NOLINTEND(readability-identifier-naming)
