#pragma once

// The small steps: an operation for each index.

#include <algorithm>

#include "core/checks.h"
#include "funcs/gpu/platform.h"

namespace fakequant::FAKEQUANT_BACKEND {

template <typename Op>
FQ_KERNEL(kThreads, 1)
void ForEachKernel(Op op, int64_t count) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  FQ_UNROLL_BY(1)
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) {
    RereadFirst(op)(i);
  }
}

template <typename Op>
void ForEach(const Context& context, int64_t count, const Op& op) {
  const int64_t blocks = std::min(CeilDivide(count, kThreads), kEnoughBlocks);
  Launch(context, ForEachKernel<Op>, {blocks, count <= kWarp ? kWarp : kThreads, 0}, op, count);
}

}  // namespace fakequant::FAKEQUANT_BACKEND
