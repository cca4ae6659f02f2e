// The frameworks copy a transposed tensor one element at a time, and miss the cache on each.

#include "kernels/permute.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "core/checks.h"
#include "core/thread_pool.h"

namespace fakequant::kernels {
namespace {

using internal::CeilDivide;

constexpr int64_t kVectorBytes = 16;
constexpr int64_t kLeastPerThread = 1 << 17;

// Strides are in elements.
struct Axis {
  int64_t length, source_stride, target_stride;
};

// In the target's order, with no axis of length 1, and with those that stay neighbours merged.
std::vector<Axis> MergedAxes(const Shape& shape, const std::vector<int>& order) {
  std::vector<Axis> axes;
  int64_t target_stride = ElementCount(shape);
  for (const int axis : order) {
    const int64_t length = shape[axis];
    const int64_t stride = ElementCount({shape.begin() + axis + 1, shape.end()});
    target_stride /= length;
    if (!axes.empty() && axes.back().source_stride == length * stride) {
      axes.back() = {axes.back().length * length, stride, target_stride};
    } else if (length > 1) {
      axes.push_back({length, stride, target_stride});
    }
  }
  return axes;
}

template <typename T>
struct Vector {
  typedef T Lanes __attribute__((vector_size(kVectorBytes)));  // NOLINT(modernize-use-using): GCC
  Lanes lanes;
};

template <size_t kFirst, typename T, size_t... kLane>
Vector<T> Interleave(Vector<T> a, Vector<T> b, std::index_sequence<kLane...> /*lanes*/) {
  return {typename Vector<T>::Lanes{(kLane % 2 == 0 ? a : b).lanes[kFirst + kLane / 2]...}};
}

// Interleaving the two halves of a square, once for each bit of its side, transposes it.
template <typename T, size_t kSide = kVectorBytes / sizeof(T)>
void TransposeSquare(const T* source, int64_t source_stride, T* target, int64_t target_stride) {
  constexpr auto kLanes = std::make_index_sequence<kSide>();
  std::array<Vector<T>, kSide> rows;
  for (Vector<T>& row : rows) {
    std::memcpy(&row, source + (&row - rows.data()) * source_stride, kVectorBytes);
  }
#pragma GCC unroll 4
  for (size_t bit = 1; bit < kSide; bit *= 2) {
    const auto last = rows;
    for (size_t i = 0; i < kSide / 2; ++i) {
      rows[2 * i] = Interleave<0>(last[i], last[kSide / 2 + i], kLanes);
      rows[2 * i + 1] = Interleave<kSide / 2>(last[i], last[kSide / 2 + i], kLanes);
    }
  }
  for (const Vector<T>& row : rows) {
    std::memcpy(target + (&row - rows.data()) * target_stride, &row, kVectorBytes);
  }
}

// `rows` and `cols` are the source's.
template <typename T>
void Transpose(const T* source, int64_t source_stride, T* target, int64_t target_stride,
               int64_t rows, int64_t cols) {
  constexpr int64_t kSide = kVectorBytes / sizeof(T);
  if (rows < kSide || cols < kSide) {
    for (int64_t col = 0; col < cols; ++col) {
      for (int64_t row = 0; row < rows; ++row) {
        target[col * target_stride + row] = source[row * source_stride + col];
      }
    }
    return;
  }
  // The last squares overlap the ones before them.
  for (int64_t next_col = 0; next_col < cols; next_col += kSide) {
    const int64_t col = std::min(next_col, cols - kSide);
    for (int64_t next_row = 0; next_row < rows; next_row += kSide) {
      const int64_t row = std::min(next_row, rows - kSide);
      TransposeSquare(source + row * source_stride + col, source_stride,
                      target + col * target_stride + row, target_stride);
    }
  }
}

// Rows that are a power of two apart share a set of the cache. Through a buffer, each line of
// either tensor is visited only once.
template <typename T, int64_t kTile>
void TransposeTile(const T* source, int64_t source_stride, T* target, int64_t target_stride,
                   int64_t rows, int64_t cols) {
  if (source_stride <= kTile) {
    return Transpose(source, source_stride, target, target_stride, rows, cols);
  }
  T tile[kTile * kTile];
  for (int64_t row = 0; row < rows; ++row) {
    const T* const line = source + row * source_stride;
    // A length that is known while compiling needs no call.
    if (cols == kTile) {
      std::memcpy(tile + row * kTile, line, kTile * sizeof(T));
    } else {
      std::copy_n(line, cols, tile + row * kTile);
    }
  }
  Transpose(tile, kTile, target, target_stride, rows, cols);
}

template <typename T>
void PermuteAs(const void* source, std::vector<Axis> axes, int64_t size, void* target) {
  constexpr int64_t kTile = sizeof(T) <= 2 ? 128 : 64;
  const auto take = [&](int64_t Axis::*stride) {
    const auto found =
        std::find_if(axes.begin(), axes.end(), [&](const Axis& axis) { return axis.*stride == 1; });
    if (found == axes.end()) return Axis{1, 0, 0};
    const Axis axis = *found;
    axes.erase(found);
    return axis;
  };
  // The source is contiguous across, and the target down, unless one axis is both.
  const Axis across = take(&Axis::source_stride);
  const Axis down = take(&Axis::target_stride);
  const int64_t strips = CeilDivide(across.length, kTile);
  const int64_t matrices = size / (across.length * down.length);
  internal::ParallelFor(matrices * strips, size / kLeastPerThread, [&](int64_t task) {
    const int64_t col = task % strips * kTile;
    const int64_t cols = std::min(kTile, across.length - col);
    const T* from = static_cast<const T*>(source) + col;
    T* to = static_cast<T*>(target) + col * across.target_stride;
    int64_t matrix = task / strips;
    for (auto axis = axes.rbegin(); axis != axes.rend(); matrix /= axis++->length) {
      from += matrix % axis->length * axis->source_stride;
      to += matrix % axis->length * axis->target_stride;
    }
    for (int64_t row = 0; row < down.length; row += kTile) {
      TransposeTile<T, kTile>(from + row * down.source_stride, down.source_stride, to + row,
                              across.target_stride, std::min(kTile, down.length - row), cols);
    }
  });
}

}  // namespace

void Permute(const void* source, const Shape& shape, const std::vector<int>& order, int item_size,
             void* target) {
  const int64_t size = ElementCount(shape);
  if (size == 0) return;
  const auto permute = item_size == 1   ? PermuteAs<uint8_t>
                       : item_size == 2 ? PermuteAs<uint16_t>
                       : item_size == 4 ? PermuteAs<uint32_t>
                                        : PermuteAs<uint64_t>;
  permute(source, MergedAxes(shape, order), size, target);
}

}  // namespace fakequant::kernels
