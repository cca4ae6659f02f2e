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
    const ScratchArray<Key<W>> key(context, computed && job.tiling.size > 0 ? 1 : 0);
    W* const out = used_tensor_scale != nullptr ? used_tensor_scale : scratch.data();
    const FindTensorScale<W> find = {plan, key.data(), out};
    if (key.data() != nullptr) {
      const Tiling whole = TileChannels({job.tiling.size}, std::nullopt);
      ReduceThen<T>(context, x, whole, Statistic{}, key.data(), nullptr, find);
    } else {
      ForEach(context, 1, find);
    }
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

template <typename Byte, typename T>
Byte* CheckMask(const TensorView<Byte>& mask, const TensorView<T>& other) {
  CheckShape("mask", mask.shape, other.shape);
  if (Overlap(mask.data, mask.size(), other.data, other.size() * int64_t{sizeof(T)})) {
    Fail("mask overlaps another tensor; it must lie apart");
  }
  return CheckData("mask", mask);
}

template <typename T, typename W>
void AttachMask(Job<W>& job, const QuantizeOptions<W>& options, const TensorView<const T>& x,
                const TensorView<T>& out) {
  if (!options.mask) return;
  if (options.keep_non_finite) Fail("give mask or keep_non_finite, not both");
  CheckMask(*options.mask, x);
  job.mask = CheckMask(*options.mask, out);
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
  AttachMask(job, options, x, out);
  RunScheme(context, job, x.data, scheme);
}

template <typename Context, typename T>
void MaskedGradientFunctor<Context, T>::operator()(const Context& context,
                                                   const TensorView<const T>& out_grad,
                                                   const TensorView<const uint8_t>& mask,
                                                   const TensorView<T>& x_grad) const {
  using namespace FAKEQUANT_BACKEND;  // NOLINT(google-build-using-namespace)
  const DefaultFloatEnvironment environment;
  auto job = Planner<ScaleType<T>>::Mask({out_grad.shape, kPrecision<T>});
  CheckData("out_grad", out_grad);
  CheckData("x_grad", x_grad);
  Attach<T>(context, job, out_grad, x_grad);
  // It is only read.
  job.mask = const_cast<uint8_t*>(CheckMask(mask, x_grad));
  Run<T>(context, job);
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
  job.scales.marks_nan = !scheme.format.has_nan() && !scale_holds_nan;
  Attach<T>(context, job, x, codes);
  if (kOnHost<Context> && job.scales.marks_nan) {
    const Tiling whole = TileChannels(x.shape, std::nullopt);
    if (IsNan(BitCast<W>(*FindKeys(context, x.data, whole, /*sees_non_finite=*/true).data()))) {
      Fail("x holds NaN, and the format has no code for it");
    }
  }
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
