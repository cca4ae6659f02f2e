#pragma once

// One core's hardware prefetcher stops at each page and while the core computes. Asking ahead is
// what lets a pass with arithmetic in it keep up with a copy.

#include <cstdint>

#include "fakequant/detail/lane.h"
#include "funcs/cpu/panel.h"

namespace fakequant::FAKEQUANT_BACKEND {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kStreamAheadBytes = 2048;

// The address may lie past the tensor: a prefetch never faults.
template <int64_t kBytes>
FQ_INLINE void Prefetch(uintptr_t address) {
  FQ_EACH(line, (kBytes + kCacheLine - 1) / kCacheLine) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(address + line * kCacheLine));
  }
}

FQ_INLINE uintptr_t AddressOf(const void* tensor, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(tensor) + bytes;
}

// How many elements ahead a pass over the panel should fetch.
template <typename T>
FQ_INLINE int64_t StreamAhead(const Panel& panel) {
  const bool contiguous = panel.rows == 1 || panel.cols == panel.stride;
  return contiguous ? kStreamAheadBytes / int64_t{sizeof(T)} : panel.stride;
}

}  // namespace fakequant::FAKEQUANT_BACKEND
