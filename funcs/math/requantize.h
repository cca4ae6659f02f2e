#pragma once

// The last step of an integer kernel.

#include "fakequant/detail/round.h"
#include "fakequant/integer_layers.h"

namespace fakequant::FAKEQUANT_BACKEND {

// The code less the zero point, of so many steps. The bounds are whole, so they can come first.
FQ_INLINE float LevelOn(const CodeGrid& grid, float steps) {
  const auto least = static_cast<float>(grid.low - grid.zero_point);
  const auto most = static_cast<float>(grid.high - grid.zero_point);
  return RoundEvenInteger(Min(Max(steps, least), most));
}

}  // namespace fakequant::FAKEQUANT_BACKEND

namespace fakequant::internal {

void CheckScale(const char* name, float scale);
void CheckGrid(const CodeGrid& grid);

}  // namespace fakequant::internal
