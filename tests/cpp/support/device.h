#pragma once

// A context, its memory and its functors, behind one interface. Each method is the functor of that
// name, for the dtype of its input.

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "funcs/observer/observer.h"
#include "tests/cpp/support/tensor.h"

namespace fakequant::testing {

struct ScaleTensors {
  OptionalTensor scale = {}, range = {}, zero_point = {}, tensor_scale = {};
};

struct AverageTensors {
  Tensor accum, state;
  OptionalTensor range;
};

struct WindowTensors {
  OptionalTensor window;
  Tensor range;
};

struct ObserverTensors {
  Tensor range, count, history, pending, share;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual bool is_gpu() const = 0;
  // Around each tensor. 0 where a sanitizer may be watching, which sees stray reads too.
  virtual size_t guard_bytes() const = 0;
  virtual Scratch Allocate(size_t bytes) = 0;
  // In either direction, after all queued work.
  virtual void Copy(void* to, const void* from, size_t bytes) = 0;
  // Returns what repeats `work`. A GPU captures it as a graph, without running it.
  virtual std::function<void()> Capture(const std::function<void()>& work) = 0;

  virtual void Cast(const Tensor& x, const Format& format, const CastOptions& options,
                    const Tensor& out) = 0;
  virtual void FakeQuantize(const Tensor& x, const Scheme& scheme, const ScaleTensors& given,
                            const Randomness& random, const Tensor& out) = 0;
  // FakeQuantizeFunctor with keep_non_finite.
  virtual void FakeQuantizeFinite(const Tensor& x, const Scheme& scheme, const ScaleTensors& given,
                                  const Randomness& random, const Tensor& out) = 0;
  // FakeQuantizeFunctor with a mask.
  virtual void FakeQuantizeMasked(const Tensor& x, const Scheme& scheme, const ScaleTensors& given,
                                  const Randomness& random, const Tensor& out,
                                  const Tensor& mask) = 0;
  virtual void MaskedGradient(const Tensor& out_grad, const Tensor& mask, const Tensor& x_grad) = 0;
  virtual void LearnedGradient(const Tensor& x, const Tensor& out_grad, const Scheme& scheme,
                               const ScaleTensors& given, const Randomness& random,
                               Estimator estimator, const Tensor& x_grad,
                               const ScaleTensors& scale_grads) = 0;
  virtual void ClippedGradient(const Tensor& x, const Tensor& out_grad, const Scheme& scheme,
                               const ScaleTensors& given, const Randomness& random,
                               const Tensor& x_grad) = 0;
  virtual void Quantize(const Tensor& x, const Scheme& scheme, const ScaleTensors& given,
                        const Randomness& random, const Tensor& codes,
                        const ScaleTensors& used) = 0;
  virtual void Dequantize(const Tensor& codes, const Scheme& scheme, const ScaleTensors& scales,
                          const Tensor& out) = 0;

  virtual void Requantize(const Tensor& sums, int axis, const Tensor& bias, const Tensor& scales,
                          float input_scale, const std::optional<CodeGrid>& grid,
                          const Tensor& out) = 0;
  virtual void Pack(const Tensor& codes, const Format& format, const Tensor& bytes) = 0;
  virtual void Unpack(const Tensor& bytes, const Format& format, const Tensor& codes) = 0;

  virtual void Observe(const Tensor& x, const Scheme& scheme, const internal::ObserverRule& rule,
                       internal::ObserverMode mode, const ObserverTensors& state,
                       const ScaleTensors& out, const OptionalTensor& sample) = 0;
  virtual void Recall(const Tensor& x, const Scheme& scheme, const internal::ObserverRule& rule,
                      const ObserverTensors& state, const Tensor& out) = 0;
  virtual void Fold(const Tensor& extremes, const internal::ObserverRule& rule,
                    const ObserverTensors& state) = 0;

  virtual void Histogram(const Tensor& x, const Calibration& calibration,
                         const Tensor& histograms) = 0;
  // False, with nothing done, on an emulator that has no library to sort with.
  virtual bool AbsPercentile(const Tensor& x, std::optional<int> axis, double percentile,
                             const Tensor& out) = 0;

  // FindAbsMaxFunctor or, with an axis, FindChannelAbsMaxFunctor.
  virtual void FindAbsMax(const Tensor& x, std::optional<int> axis, const Tensor& abs_max,
                          const AbsMaxOptions& options) = 0;
  // One of the four ClipAndFakeQuant functors, by options.axis and options.dequantize.
  virtual void ClipAndFakeQuant(const Tensor& x, const Tensor& range,
                                const AbsMaxQuantOptions& options, const Tensor& out) = 0;
  virtual void AbsMaxFakeQuant(const Tensor& x, const AbsMaxQuantOptions& options,
                               const Tensor& out, const Tensor& abs_max) = 0;
  virtual void DequantizeLevels(const Tensor& levels, const Tensor& range, std::optional<int> axis,
                                const OptionalTensor& second_range, double max_range,
                                const Tensor& out) = 0;
  virtual void FindMovingAverageAbsMax(DType dtype, const Tensor& abs_max,
                                       const AverageTensors& last, double rate,
                                       const AverageTensors& next) = 0;
  virtual void FindRangeAbsMax(DType dtype, const Tensor& abs_max, const WindowTensors& last,
                               const Tensor& iteration, const WindowTensors& next) = 0;
};

// A device, or else why there is none.
struct Opened {
  std::unique_ptr<Device> device;
  std::string absence;
};

// The contexts that are linked into this executable, by name.
inline std::map<std::string, std::function<Opened()>>& Devices() {
  static std::map<std::string, std::function<Opened()>> devices;
  return devices;
}

}  // namespace fakequant::testing
