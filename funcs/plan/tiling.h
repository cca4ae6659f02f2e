#pragma once

#include <optional>

#include "fakequant/scheme.h"
#include "funcs/plan/job.h"

namespace fakequant::internal {

// One group for the tensor, or one for each index along `axis`.
Tiling TileChannels(const Shape& shape, std::optional<int> axis);

Tiling TileScheme(const Shape& shape, const Scheme& scheme);

}  // namespace fakequant::internal
