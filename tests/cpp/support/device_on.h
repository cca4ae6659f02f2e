#pragma once

// Device's functors, for any context.

#include <utility>

#include "tests/cpp/support/device.h"

namespace fakequant::testing {

template <typename Context>
class DeviceOn : public Device {
 public:
  explicit DeviceOn(Context context) : context_(std::move(context)) {}

  Scratch Allocate(size_t bytes) override { return context_.Allocate(bytes); }

  void Cast(const Tensor& x, const Format& format, const CastOptions& options,
            const Tensor& out) override {
    Call<CastFunctor>(x.dtype(), View{x}, format, options, View{out});
  }

  void FakeQuantize(const Tensor& x, const Scheme& scheme, const ScaleTensors& given,
                    const Randomness& random, const Tensor& out) override {
    Call<FakeQuantizeFunctor>(x.dtype(), View{x}, scheme, Options{given, random}, View{out});
  }

  void FakeQuantizeFinite(const Tensor& x, const Scheme& scheme, const ScaleTensors& given,
                          const Randomness& random, const Tensor& out) override {
    Call<FakeQuantizeFunctor>(x.dtype(), View{x}, scheme, Options{given, random, true}, View{out});
  }

  void FakeQuantizeMasked(const Tensor& x, const Scheme& scheme, const ScaleTensors& given,
                          const Randomness& random, const Tensor& out,
                          const Tensor& mask) override {
    Call<FakeQuantizeFunctor>(x.dtype(), View{x}, scheme, Options{given, random, false, mask},
                              View{out});
  }

  void MaskedGradient(const Tensor& out_grad, const Tensor& mask, const Tensor& x_grad) override {
    Call<MaskedGradientFunctor>(out_grad.dtype(), View{out_grad}, View{mask}, View{x_grad});
  }

  void LearnedGradient(const Tensor& x, const Tensor& out_grad, const Scheme& scheme,
                       const ScaleTensors& given, const Randomness& random, Estimator estimator,
                       const Tensor& x_grad, const ScaleTensors& scale_grads) override {
    Call<LearnedGradientFunctor>(x.dtype(), View{x}, View{out_grad}, scheme, Options{given, random},
                                 estimator, View{x_grad}, Options{scale_grads, {}});
  }

  void ClippedGradient(const Tensor& x, const Tensor& out_grad, const Scheme& scheme,
                       const ScaleTensors& given, const Randomness& random,
                       const Tensor& x_grad) override {
    Call<ClippedGradientFunctor>(x.dtype(), View{x}, View{out_grad}, scheme, Options{given, random},
                                 View{x_grad});
  }

  void Quantize(const Tensor& x, const Scheme& scheme, const ScaleTensors& given,
                const Randomness& random, const Tensor& codes, const ScaleTensors& used) override {
    Call<QuantizeFunctor>(x.dtype(), View{x}, scheme, Options{given, random}, View{codes},
                          Options{used, {}});
  }

  void Dequantize(const Tensor& codes, const Scheme& scheme, const ScaleTensors& scales,
                  const Tensor& out) override {
    Call<DequantizeFunctor>(out.dtype(), View{codes}, scheme, Options{scales, {}}, View{out});
  }

  void Requantize(const Tensor& sums, int axis, const Tensor& bias, const Tensor& scales,
                  float input_scale, const std::optional<CodeGrid>& grid,
                  const Tensor& out) override {
    RequantizeFunctor<Context>()(context_, View{sums}, axis, View{bias}, View{scales}, input_scale,
                                 grid, View{out});
  }

  void Pack(const Tensor& codes, const Format& format, const Tensor& bytes) override {
    PackFunctor<Context>()(context_, View{codes}, format, View{bytes});
  }

  void Unpack(const Tensor& bytes, const Format& format, const Tensor& codes) override {
    UnpackFunctor<Context>()(context_, View{bytes}, format, View{codes});
  }

  void Observe(const Tensor& x, const Scheme& scheme, const internal::ObserverRule& rule,
               internal::ObserverMode mode, const ObserverTensors& state, const ScaleTensors& out,
               const OptionalTensor& sample) override {
    Call<internal::ObserveFunctor>(x.dtype(), View{x}, scheme, rule, mode, StateOf(state),
                                   Options{out, {}}, Maybe<int64_t>(sample));
  }

  void Recall(const Tensor& x, const Scheme& scheme, const internal::ObserverRule& rule,
              const ObserverTensors& state, const Tensor& out) override {
    Call<internal::RecallFunctor>(x.dtype(), View{x}, scheme, rule, StateOf(state), Options{{}, {}},
                                  View{out});
  }

  void Fold(const Tensor& extremes, const internal::ObserverRule& rule,
            const ObserverTensors& state) override {
    internal::FoldFunctor<Context>()(context_, View{extremes}, rule, StateOf(state));
  }

  void Histogram(const Tensor& x, const Calibration& calibration,
                 const Tensor& histograms) override {
    Call<HistogramFunctor>(x.dtype(), View{x}, calibration, View{histograms});
  }

#ifdef FAKEQUANT_NO_SORT
  bool AbsPercentile(const Tensor& /*x*/, std::optional<int> /*axis*/, double /*percentile*/,
                     const Tensor& /*out*/) override {
    return false;
  }
#else
  bool AbsPercentile(const Tensor& x, std::optional<int> axis, double percentile,
                     const Tensor& out) override {
    Call<AbsPercentileFunctor>(x.dtype(), View{x}, axis, percentile, View{out});
    return true;
  }
#endif

  void FindAbsMax(const Tensor& x, std::optional<int> axis, const Tensor& abs_max,
                  const AbsMaxOptions& options) override {
    if (!axis) return Call<FindAbsMaxFunctor>(x.dtype(), View{x}, View{abs_max}, options);
    Call<FindChannelAbsMaxFunctor>(x.dtype(), View{x}, *axis, View{abs_max}, options);
  }

  void ClipAndFakeQuant(const Tensor& x, const Tensor& range, const AbsMaxQuantOptions& options,
                        const Tensor& out) override {
    const auto& [levels, axis, dequantize] = options;
    if (axis && dequantize) {
      Call<ChannelClipFakeQuantDequantFunctor>(x.dtype(), View{x}, View{range}, *axis, levels,
                                               View{out});
    } else if (axis) {
      Call<ChannelClipAndFakeQuantFunctor>(x.dtype(), View{x}, View{range}, *axis, levels,
                                           View{out});
    } else if (dequantize) {
      Call<ClipAndFakeQuantDequantFunctor>(x.dtype(), View{x}, View{range}, levels, View{out});
    } else {
      Call<ClipAndFakeQuantFunctor>(x.dtype(), View{x}, View{range}, levels, View{out});
    }
  }

  void AbsMaxFakeQuant(const Tensor& x, const AbsMaxQuantOptions& options, const Tensor& out,
                       const Tensor& abs_max) override {
    Call<AbsMaxFakeQuantFunctor>(x.dtype(), View{x}, options, View{out}, View{abs_max});
  }

  void DequantizeLevels(const Tensor& levels, const Tensor& range, std::optional<int> axis,
                        const OptionalTensor& second_range, double max_range,
                        const Tensor& out) override {
    Call<DequantizeLevelsFunctor>(levels.dtype(), View{levels},
                                  Ranges{range, axis, second_range, max_range}, View{out});
  }

  void FindMovingAverageAbsMax(DType dtype, const Tensor& abs_max, const AverageTensors& last,
                               double rate, const AverageTensors& next) override {
    Call<FindMovingAverageAbsMaxFunctor>(dtype, View{abs_max}, Average{last}, rate, Average{next});
  }

  void FindRangeAbsMax(DType dtype, const Tensor& abs_max, const WindowTensors& last,
                       const Tensor& iteration, const WindowTensors& next) override {
    Call<FindRangeAbsMaxFunctor>(dtype, View{abs_max}, Window{last}, View{iteration}, Window{next});
  }

 protected:
  const Context& context() const { return context_; }

 private:
  template <typename S>
  static OptionalView<S> Maybe(const OptionalTensor& tensor) {
    return tensor ? OptionalView<S>(tensor->As<S>()) : std::nullopt;
  }

  static internal::ObserverState StateOf(const ObserverTensors& state) {
    return {state.range.As<float>(), state.count.As<float>(), state.history.As<float>(),
            state.pending.As<float>(), state.share.As<float>()};
  }

  // Each of these becomes whichever type the functor asks for.
  // NOLINTBEGIN(google-explicit-constructor)
  struct View {
    const Tensor& tensor;
    template <typename T>
    operator TensorView<T>() const {
      return tensor.As<T>();
    }
  };

  struct Options {
    const ScaleTensors& of;
    Randomness random;
    bool keep_non_finite = false;
    OptionalTensor mask = {};
    template <typename S>
    operator Scales<S>() const {
      return {Maybe<S>(of.scale), Maybe<S>(of.range), Maybe<S>(of.zero_point),
              Maybe<S>(of.tensor_scale)};
    }
    template <typename S>
    operator QuantizeOptions<S>() const {
      return {*this, random, keep_non_finite, Maybe<uint8_t>(mask)};
    }
  };

  struct Ranges {
    const Tensor& range;
    std::optional<int> axis;
    const OptionalTensor& second_range;
    double max_range;
    template <typename S>
    operator LevelRanges<S>() const {
      return {range.As<const S>(), axis, Maybe<const S>(second_range), max_range};
    }
  };

  struct Average {
    const AverageTensors& of;
    template <typename S>
    operator MovingAverage<S>() const {
      return {of.accum.As<S>(), of.state.As<S>(), Maybe<S>(of.range)};
    }
  };

  struct Window {
    const WindowTensors& of;
    template <typename S>
    operator RangeWindow<S>() const {
      return {Maybe<S>(of.window), of.range.As<S>()};
    }
  };
  // NOLINTEND(google-explicit-constructor)

  template <template <typename, typename> class Functor, typename... Arguments>
  void Call(DType dtype, const Arguments&... arguments) const {
    if (dtype == DType::kFloat16) return Functor<Context, float16>()(context_, arguments...);
    if (dtype == DType::kBfloat16) return Functor<Context, bfloat16>()(context_, arguments...);
    if (dtype == DType::kFloat32) return Functor<Context, float>()(context_, arguments...);
    Functor<Context, double>()(context_, arguments...);
  }

  Context context_;
};

}  // namespace fakequant::testing
