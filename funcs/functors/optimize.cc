#include "fakequant/optimize.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/checks.h"
#include "core/float_environment.h"
#include "core/thread_pool.h"
#include "funcs/cpu/optimize.h"
#include "funcs/plan/plan.h"

namespace fakequant {
namespace {

using namespace internal;  // NOLINT(google-build-using-namespace)

// It stays in the first level of cache.
constexpr int64_t kPiece = 4096;

OptimizeKernels KernelsFor([[maybe_unused]] const CPUContext& context) {
#ifdef __x86_64__
  if (context.isa_level() == 2) return avx512::Optimizers();
  if (context.isa_level() == 1) return avx2::Optimizers();
#endif
  return baseline::Optimizers();
}

// Calls work(first, end) on runs of `count` items, each of which costs as much as `cost` elements
// of a plain pass.
template <typename Work>
void Share(int64_t count, int64_t cost, const Work& work) {
  const int64_t each = std::max<int64_t>(kLeastElementsPerThread / std::max<int64_t>(cost, 1), 1);
  const int64_t tasks = CeilDivide(count, each);
  const DefaultFloatEnvironment environment;
  ParallelFor(tasks, tasks,
              [&](int64_t task) { work(task * each, std::min((task + 1) * each, count)); });
}

void CheckFinite(const char* name, const TensorView<const float>& view) {
  const float* const data = CheckData(name, view);
  if (!std::all_of(data, data + view.size(), [](float x) { return std::isfinite(x); })) {
    Fail(name, " must be finite");
  }
}

void CheckOut(const TensorView<const float>& x, const TensorView<float>& out) {
  if (out.shape != x.shape) CheckShape("out", out.shape, x.shape);
  const auto from = reinterpret_cast<uintptr_t>(CheckData("x", x));
  const auto to = reinterpret_cast<uintptr_t>(CheckData("out", out));
  if (from != to && std::max(from, to) - std::min(from, to) < x.size() * sizeof(float)) {
    Fail("out must be the input itself, or lie apart from it");
  }
}

// `by_part` is (G, inputs).
WeightJob PlanWeight(const TensorView<const float>& weight, const char* name, const Shape& by_part,
                     const Scheme& scheme, const Scales<const float>& scales) {
  const Shape& shape = weight.shape;
  if (shape.size() != 2) Fail("weight must be a matrix, got shape ", ShapeText(shape));
  if (by_part.size() != 2 || by_part[0] < 1 || shape[0] % by_part[0] != 0 ||
      by_part[1] != shape[1]) {
    Fail(name, " must be (G, ", shape[1], ") for a G that divides ", shape[0], ", got shape ",
         ShapeText(by_part));
  }
  if (scheme.rounding == Rounding::kStochastic) Fail("the scheme must not round stochastically");
  const bool by_range = scheme.arithmetic == Arithmetic::kPaddle;
  if (!(by_range ? scales.range : scales.scale) ||
      (scheme.has_tensor_scale() && !scales.tensor_scale)) {
    Fail("scheme '", scheme.ToString(), "' needs all the scales that QuantizeFunctor gives");
  }
  const auto job = Planner<float>::FakeQuantize({shape, kPrecision<float>}, scheme, {scales, {}});
  Planner<float>::CheckValues(job);
  CheckFinite("weight", weight);
  Shape tile = scheme.block.size() == 2 ? scheme.block : shape;
  if (scheme.block.size() == 1) {
    const size_t axis = ResolveAxis(scheme.axis.value_or(-1), shape);
    tile[1 - axis] = 1;
    if (scheme.block[0] > 0) tile[axis] = scheme.block[0];
  } else if (scheme.axis) {
    tile[ResolveAxis(*scheme.axis, shape)] = 1;
  }
  for (const int axis : {0, 1})
    tile[axis] = std::max<int64_t>(std::min(tile[axis], shape[axis]), 1);
  return {job,
          weight.data,
          shape[0],
          shape[1],
          tile[0],
          tile[1],
          CeilDivide(shape[1], tile[1]),
          shape[0] / by_part[0]};
}

// Returns how far apart a run's values lie.
int64_t CheckRotation(const TensorView<const float>& x, int axis, int64_t block,
                      const TensorView<float>& out) {
  const size_t at = ResolveAxis(axis, x.shape);
  if (block < 1 || (block & (block - 1)) != 0 || x.shape[at] % block != 0) {
    Fail("a rotation's block must be a power of two that divides ", x.shape[at], ", got ", block);
  }
  CheckOut(x, out);
  return ElementCount(Shape(x.shape.begin() + static_cast<int>(at) + 1, x.shape.end()));
}

void Rotate(const CPUContext& context, const float* x, int64_t size, int64_t block, int64_t inner,
            float* out) {
  const auto factor = static_cast<float>(1 / std::sqrt(static_cast<double>(block)));
  const int64_t piece = CeilDivide(kPiece, block * inner) * block * inner;
  for (int64_t at = 0; at < size; at += piece) {
    KernelsFor(context).hadamard(x + at, std::min(piece, size - at), block, inner, factor,
                                 out + at);
  }
}

}  // namespace

void ScaleSearchFunctor::operator()(const CPUContext& context,
                                    const TensorView<const float>& weight,
                                    const TensorView<const float>& importance, const Scheme& scheme,
                                    const Scales<float>& scales) const {
  const DefaultFloatEnvironment environment;
  const WeightJob job =
      PlanWeight(weight, "importance", importance.shape, scheme,
                 {scales.scale, scales.range, scales.zero_point, scales.tensor_scale});
  CheckFinite("importance", importance);
  float* const scale = (scales.scale ? scales.scale : scales.range)->data;
  float* const zero_point = scales.zero_point ? scales.zero_point->data : nullptr;
  const int64_t groups = CeilDivide(job.rows, job.tile_rows) * job.columns;
  Share(groups, 16 * job.tile_rows * job.tile_cols, [&](int64_t first, int64_t end) {
    for (int64_t group = first; group < end; ++group) {
      KernelsFor(context).search(job, importance.data, group, scale, zero_point);
    }
  });
}

void GptqFunctor::operator()(const CPUContext& context, const TensorView<const float>& weight,
                             const Feedback& feedback, const Scheme& scheme,
                             const Scales<const float>& scales,
                             const TensorView<float>& out) const {
  const DefaultFloatEnvironment environment;
  const WeightJob job = PlanWeight(weight, "order", feedback.order.shape, scheme, scales);
  const int64_t parts = feedback.order.shape[0], cols = job.cols;
  CheckShape("gains", feedback.gains.shape, {parts, cols, cols});
  CheckFinite("gains", feedback.gains);
  CheckOut(weight, out);
  const int64_t* const order = CheckData("order", feedback.order);
  std::vector<bool> seen(parts * cols);
  for (int64_t at = 0; at < parts * cols; ++at) {
    const int64_t col = order[at];
    if (col < 0 || col >= cols || seen[at - at % cols + col]) {
      Fail("each row of order must hold every column once");
    }
    seen[at - at % cols + col] = true;
  }
  // Memory comes first, so that a lack of it changes nothing.
  const int64_t per_part = CeilDivide(job.part_rows, kSweptRows), pieces = parts * per_part;
  const int64_t tasks = std::min<int64_t>(
      {pieces, GetNumThreads(), CeilDivide(weight.size() * 16, kLeastElementsPerThread)});
  const int64_t room = kSweptRows * (cols + 3 * job.columns);
  const Scratch scratch = context.Allocate(tasks * room * sizeof(float));
  ParallelFor(tasks, tasks, [&](int64_t task) {
    for (int64_t piece = task; piece < pieces; piece += tasks) {
      const int64_t part = piece / per_part, row = piece % per_part * kSweptRows;
      KernelsFor(context).sweep(
          job, {order + part * cols, feedback.gains.data + part * cols * cols,
                part * job.part_rows + row, std::min(kSweptRows, job.part_rows - row),
                static_cast<float*>(scratch.get()) + task * room, out.data});
    }
  });
}

void HadamardFunctor::operator()(const CPUContext& context, const TensorView<const float>& x,
                                 int axis, int64_t block, const TensorView<float>& out) const {
  const int64_t inner = CheckRotation(x, axis, block, out), run = block * inner;
  if (x.size() == 0) return;
  Share(x.size() / run, run, [&](int64_t first, int64_t end) {
    Rotate(context, x.data + first * run, (end - first) * run, block, inner,
           out.data + first * run);
  });
}

void RotatedFakeQuantizeFunctor::operator()(const CPUContext& context,
                                            const TensorView<const float>& x, int64_t block,
                                            const Scheme& scheme,
                                            const TensorView<float>& out) const {
  CheckRotation(x, -1, block, out);
  scheme.Check();
  scheme.ScaleShape(x.shape);
  if (scheme.rounding == Rounding::kStochastic) Fail("the scheme must not round stochastically");
  if (x.size() == 0) return;
  const FakeQuantizeFunctor<CPUContext, float> round;
  const int64_t cols = x.shape.back();
  if (scheme.block.size() != 1 || scheme.has_tensor_scale() ||
      ResolveAxis(scheme.axis.value_or(-1), x.shape) + 1 != x.shape.size()) {
    HadamardFunctor()(context, x, -1, block, out);
    round(context, out, scheme, {}, out);
    return HadamardFunctor()(context, out, -1, block, out);
  }
  Scheme by_row = scheme;
  by_row.axis = std::nullopt;
  const int64_t rows = CeilDivide(8 * kPiece, cols);
  Share(x.size() / cols, cols, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row += rows) {
      const TensorView<float> piece(out.data + row * cols, {std::min(rows, end - row), cols});
      Rotate(context, x.data + row * cols, piece.size(), block, 1, piece.data);
      round(context, piece, by_row, {}, piece);
      Rotate(context, piece.data, piece.size(), block, 1, piece.data);
    }
  });
}

}  // namespace fakequant
