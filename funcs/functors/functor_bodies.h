#pragma once

// The bodies of the functors in fakequant/functors.h, for any backend: see funcs/functors/run.h.

#include "fakequant/functors.h"
#include "funcs/functors/run.h"

namespace fakequant {
namespace FAKEQUANT_BACKEND {

// Finds the tensor's scale, if the scheme has two levels. The result must outlive the job.
template <typename T, typename Context, typename W = ScaleType<T>>
ScratchArray<W> SettleTensorScale(const Context& context, Job<W>& job, const T* x,
                                  const Scheme& scheme, W* used_tensor_scale = nullptr) {
  ScalePlan<W>& plan = job.scales;
  const bool given = plan.tensor_scale.data != nullptr;
  const bool computed = scheme.has_tensor_scale() && !given && plan.scale.data == nullptr;
  ScratchArray<W> scratch(context, computed && used_tensor_scale == nullptr ? 1 : 0);
  if (computed || (given && used_tensor_scale != nullptr)) {
    ScratchArray<Key<W>> key;
    if (computed) key = FindKeys(context, x, TileChannels({job.tiling.size}, std::nullopt));
    W* const out = used_tensor_scale != nullptr ? used_tensor_scale : scratch.data();
    ForEach(
        context, 1,
        FindTensorScale<W>{plan.tensor_scale, key.data(), plan.range_level * plan.grid.high, out});
    plan.tensor_scale.data = out;
  }
  return scratch;
}

// Gives the job its groups' mean magnitudes, if it averages. The result must outlive the job.
template <typename T, typename Context, typename W = ScaleType<T>>
ScratchArray<W> SettleMeans(const Context& context, Job<W>& job, const T* x) {
  if (!job.scales.averages || job.tiling.size == 0) return {};
  const ScratchArray<Key<W>> keys = FindKeys(context, x, job.tiling);
  AverageKeys(context, x, job.tiling, keys.data());
  ScratchArray<W> means(context, job.tiling.groups);
  ForEach(context, job.tiling.groups, DecodeAbsMax<W>{keys.data(), 0, means.data()});
  job.scales.range.data = means.data();
  job.scales.computed = false;
  return means;
}

template <typename T, typename Context, typename W = ScaleType<T>>
void RunScheme(const Context& context, Job<W>& job, const T* x, const Scheme& scheme,
               W* used_tensor_scale = nullptr) {
  const ScratchArray<W> tensor_scale =
      SettleTensorScale(context, job, x, scheme, used_tensor_scale);
  const ScratchArray<W> means = SettleMeans(context, job, x);
  Run<T>(context, job);
}

template <typename T, typename Context, typename W = ScaleType<T>>
Job<W> GradientJob(const Context& context, const TensorView<const T>& x,
                   const TensorView<const T>& out_grad, const Scheme& scheme,
                   const QuantizeOptions<W>& options, const TensorView<T>& x_grad) {
  auto job = Planner<W>::FakeQuantize({x.shape, kPrecision<T>}, scheme, options);
  CheckShape("out_grad", out_grad.shape, x.shape);
  const int64_t bytes = x.size() * int64_t{sizeof(T)};
  CheckApart("out_grad", out_grad.data, bytes, x_grad.data, bytes);
  job.element.branches.output = Output::kGradient;
  job.out_grad = CheckData("out_grad", out_grad);
  CheckData("x_grad", x_grad);
  Attach<T>(context, job, x, x_grad);
  return job;
}

}  // namespace FAKEQUANT_BACKEND

template <typename Context, typename T>
void CastFunctor<Context, T>::operator()(const Context& context, const TensorView<const T>& x,
                                         const Format& format, const CastOptions& options,
                                         const TensorView<T>& out) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const DefaultFloatEnvironment environment;
  auto job = Planner<ScaleType<T>>::Cast({x.shape, kPrecision<T>}, format, options);
  Attach<T>(context, job, x, out);
  Run<T>(context, job);
}

template <typename Context, typename T>
void FakeQuantizeFunctor<Context, T>::operator()(const Context& context,
                                                 const TensorView<const T>& x, const Scheme& scheme,
                                                 const QuantizeOptions<ScaleType<T>>& options,
                                                 const TensorView<T>& out) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const DefaultFloatEnvironment environment;
  auto job = Planner<ScaleType<T>>::FakeQuantize({x.shape, kPrecision<T>}, scheme, options);
  Attach<T>(context, job, x, out);
  RunScheme(context, job, x.data, scheme);
}

template <typename Context, typename T>
void ClippedGradientFunctor<Context, T>::operator()(const Context& context,
                                                    const TensorView<const T>& x,
                                                    const TensorView<const T>& out_grad,
                                                    const Scheme& scheme,
                                                    const QuantizeOptions<ScaleType<T>>& options,
                                                    const TensorView<T>& x_grad) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const DefaultFloatEnvironment environment;
  auto job = GradientJob(context, x, out_grad, scheme, options, x_grad);
  RunScheme(context, job, x.data, scheme);
}

template <typename Context, typename T>
void QuantizeFunctor<Context, T>::operator()(const Context& context, const TensorView<const T>& x,
                                             const Scheme& scheme,
                                             const QuantizeOptions<ScaleType<T>>& options,
                                             const TensorView<void>& codes,
                                             const Scales<ScaleType<T>>& used) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  using W = ScaleType<T>;
  const DefaultFloatEnvironment environment;
  auto job = Planner<W>::Quantize({x.shape, kPrecision<T>}, scheme, options, used);
  // A computed power-of-two scale is NaN for such a group anyway, and that is its encoding.
  const bool scale_holds_nan = job.scales.computed && job.scales.statistic.sees_non_finite;
  ScratchArray<Key<W>> nan_keys;
  if (!scheme.format.has_nan() && !scale_holds_nan) {
    nan_keys = FindKeys(context, CheckData("x", x), job.tiling, /*sees_non_finite=*/true);
  }
  job.scales.nan_keys = nan_keys.data();
  Attach<T>(context, job, x, codes);
  RunScheme(context, job, x.data, scheme, used.tensor_scale ? used.tensor_scale->data : nullptr);
}

template <typename Context, typename T>
void DequantizeFunctor<Context, T>::operator()(const Context& context,
                                               const TensorView<const void>& codes,
                                               const Scheme& scheme,
                                               const Scales<const ScaleType<T>>& scales,
                                               const TensorView<T>& out) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const DefaultFloatEnvironment environment;
  auto job = Planner<ScaleType<T>>::Dequantize({codes.shape, kPrecision<T>}, scheme, scales);
  Attach<T>(context, job, codes, out, scheme.scale_format == ScaleFormat::kE8m0);
  Run<T>(context, job);
}

}  // namespace fakequant
