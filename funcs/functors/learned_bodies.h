#pragma once

// The body of LearnedGradientFunctor, for any backend: see funcs/functors/run.h.

#include <utility>

#include "funcs/functors/functor_bodies.h"
#include "funcs/math/learned.h"

namespace fakequant {
namespace FAKEQUANT_BACKEND {

// Room for `count` partial sums of each gradient, or the gradients themselves if each group has
// one.
template <typename W>
class PartialSums {
 public:
  template <typename Context>
  PartialSums(const Context& context, int64_t count, int64_t groups, const Sums<W>& gradients)
      : sums_(gradients) {
    if (count == groups) return;
    const bool both = gradients.zero_point != nullptr;
    scratch_ = ScratchArray<W>(context, both ? 2 * count : count);
    sums_ = {scratch_.data(), both ? scratch_.data() + count : nullptr};
  }

  const Sums<W>& sums() const { return sums_; }

 private:
  ScratchArray<W> scratch_;
  Sums<W> sums_;
};

template <typename Context, typename W>
void FinishSums(const Context& context, Tiling tiling, PartialSums<W> partials,
                const Sums<W>& gradients) {
  const int64_t groups = tiling.groups;
  while (tiling.size > groups) {
    const int64_t pieces = CeilDivide(tiling.tile_rows * tiling.tile_cols, kPieceLength);
    PartialSums<W> fewer(context, pieces * groups, groups, gradients);
    ForEach(context, pieces * groups, SumPartials<W>{tiling, partials.sums(), fewer.sums()});
    partials = std::move(fewer);
    tiling = TileChannels({pieces, groups}, 1);
  }
}

// Sums are written while every input is still in use.
template <typename T, typename W>
void CheckSumsApart(const Job<W>& job, const Sums<W>& sums) {
  const ScalePlan<W>& plan = job.scales;
  const int64_t elements = job.tiling.size * int64_t{sizeof(T)};
  const int64_t scales = job.tiling.groups * int64_t{sizeof(W)};
  const std::pair<const void*, int64_t> tensors[] = {{job.x, elements},
                                                     {job.out_grad, elements},
                                                     {job.out, elements},
                                                     {plan.scale.data, scales},
                                                     {plan.range.data, scales},
                                                     {plan.zero_point.data, scales},
                                                     {plan.tensor_scale.data, sizeof(W)}};
  const auto meet = [&](const W* sum, const void* tensor, int64_t bytes) {
    return sum != nullptr && tensor != nullptr && Overlap(sum, scales, tensor, bytes);
  };
  bool overlap = meet(sums.scale, sums.zero_point, scales);
  for (const auto& [tensor, bytes] : tensors) {
    overlap = overlap || meet(sums.scale, tensor, bytes) || meet(sums.zero_point, tensor, bytes);
  }
  if (overlap) Fail("the gradients of the scales must lie apart from every other tensor");
}

}  // namespace FAKEQUANT_BACKEND

template <typename Context, typename T>
void LearnedGradientFunctor<Context, T>::operator()(
    const Context& context, const TensorView<const T>& x, const TensorView<const T>& out_grad,
    const Scheme& scheme, const QuantizeOptions<ScaleType<T>>& options, Estimator estimator,
    const TensorView<T>& x_grad, const Scales<ScaleType<T>>& scale_grads) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  using W = ScaleType<T>;
  const DefaultFloatEnvironment environment;
  Job<W> job = GradientJob(context, x, out_grad, scheme, options, x_grad);
  const Sums<W> gradients = Planner<W>::Gradients(x.shape, scheme, options.given, scale_grads);
  CheckSumsApart<T>(job, gradients);
  const int64_t groups = job.tiling.groups;
  if (job.tiling.size == 0) return ForEachIfAny(context, groups, ClearSums<W>{gradients});

  const ScratchArray<W> tensor_scale = SettleTensorScale(context, job, x.data, scheme);
  const SumOrder order = OrderSums(job.tiling);
  PartialSums<W> partials(context, order.partials.size, groups, gradients);
  Learn<T>(context, {job, estimator == Estimator::kClipped, order, partials.sums()});
  FinishSums(context, order.partials, std::move(partials), gradients);
  if (options.given.range) {
    ForEach(context, groups, ScaleToRangeGradient<W>{gradients.scale, job.scales.range_level});
  }
}

}  // namespace fakequant
