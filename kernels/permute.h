#pragma once

#include <vector>

#include "fakequant/export.h"
#include "fakequant/tensor.h"

namespace fakequant::kernels {

// Copies a tensor on the host so that axis i of `target` is axis order[i] of `source`. They are
// dense and apart, `shape` is the source's, and an element has 1, 2, 4 or 8 bytes.
FAKEQUANT_API void Permute(const void* source, const Shape& shape, const std::vector<int>& order,
                           int item_size, void* target);

}  // namespace fakequant::kernels
