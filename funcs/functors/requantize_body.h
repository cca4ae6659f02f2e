#pragma once

// The body of RequantizeFunctor, for any backend: see funcs/functors/run.h.

#include "funcs/functors/run.h"
#include "funcs/math/requantize.h"

namespace fakequant {
namespace FAKEQUANT_BACKEND {

// A row is a channel's plane or, if that is one element, all the channels.
template <bool kRounds, bool kAcross>
struct RequantizePiece {
  const int32_t *sums, *bias;
  const float* scales;
  float* out;
  float input_scale;
  CodeGrid grid;
  int64_t channels, length, piece, pieces_per_row;

  FQ_INLINE void operator()(int64_t index) const {
    const RequantizePiece own = *this;  // No store can change a copy.
    const int64_t row = index / pieces_per_row, first = index % pieces_per_row * piece;
    const int64_t end = first + piece < length ? first + piece : length;
    const int64_t channel = row % channels;
    const auto row_bias = static_cast<uint32_t>(bias[channel]);
    const float row_scale = scales[channel];
    for (int64_t i = first, at = row * length + first; i < end; ++i, ++at) {
      // It wraps around, as the engine's sum does.
      const auto sum = static_cast<int32_t>(own.sums[at] + (kAcross ? own.bias[i] : row_bias));
      const float unit = own.input_scale * (kAcross ? own.scales[i] : row_scale);
      const float steps = static_cast<float>(sum) * (kRounds ? unit / own.grid.scale : unit);
      own.out[at] = kRounds ? LevelOn(own.grid, steps) * own.grid.scale : steps;
    }
  }
};

}  // namespace FAKEQUANT_BACKEND

template <typename Context>
void RequantizeFunctor<Context>::operator()(const Context& context,
                                            const TensorView<const int32_t>& sums, int axis,
                                            const TensorView<const int32_t>& bias,
                                            const TensorView<const float>& scales,
                                            float input_scale, const std::optional<CodeGrid>& grid,
                                            const TensorView<float>& out) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const size_t at = ResolveAxis(axis, sums.shape);
  const int64_t size = TileChannels(sums.shape, std::nullopt).size, channels = sums.shape[at];
  CheckShape("bias", bias.shape, {channels});
  CheckShape("scales", scales.shape, {channels});
  if (out.shape != sums.shape) CheckShape("out", out.shape, sums.shape);
  CheckScale("input_scale", input_scale);
  if (grid) CheckGrid(*grid);
  if (Overlap(CheckData("sums", sums), size * 4, CheckData("out", out), size * 4) ||
      Overlap(CheckData("bias", bias), channels * 4, out.data, size * 4) ||
      Overlap(CheckData("scales", scales), channels * 4, out.data, size * 4)) {
    Fail("out overlaps an input; they must lie apart");
  }
  if (size == 0) return;
  const int64_t plane = ElementCount(Shape(sums.shape.begin() + at + 1, sums.shape.end()));
  const int64_t length = plane == 1 ? channels : plane, piece = kOnHost<Context> ? 4096 : 4;
  const int64_t pieces = CeilDivide(length, piece);
  const auto run = [&](auto op) {
    op = {sums.data, bias.data, scales.data, out.data, input_scale, grid.value_or(CodeGrid{1}),
          channels,  length,    piece,       pieces};
    ForEachPiece(context, size / length * pieces, size, op);
  };
  if (!grid) {
    return plane == 1 ? run(RequantizePiece<false, true>{}) : run(RequantizePiece<false, false>{});
  }
  plane == 1 ? run(RequantizePiece<true, true>{}) : run(RequantizePiece<true, false>{});
}

}  // namespace fakequant
