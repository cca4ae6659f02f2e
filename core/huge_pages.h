#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace fakequant::internal {

inline constexpr size_t kHugePage = size_t{2} << 20;

// Faulting in a fresh output 4 KiB at a time costs several times the work of filling it.
inline void AdviseHugePages(void* data, size_t bytes) {
  if (std::align(kHugePage, kHugePage, data, bytes) == nullptr) return;
#ifdef MADV_HUGEPAGE
  // Only advice, so a refusal changes nothing.
  madvise(data, bytes - bytes % kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace fakequant::internal
