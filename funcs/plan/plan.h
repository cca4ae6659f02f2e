#pragma once

// Turns a functor's arguments into a Job, and refuses those that make no sense. It reads no tensor,
// so it is the same for every device. The caller fills in the Job's tensors.

#include <optional>

#include "fakequant/functors.h"
#include "fakequant/paddle_functors.h"
#include "funcs/plan/grid.h"
#include "funcs/plan/job.h"
#include "funcs/plan/sum_order.h"

namespace fakequant::internal {

// What a plan needs to know of x.
struct Operand {
  const Shape& shape;
  const Precision& dtype;
};

template <typename W>
struct Planner {
  static Job<W> Cast(const Operand& x, const Format& format, const CastOptions& options);

  static Job<W> Mask(const Operand& x);

  // Gives values. A two-level scheme's tensor scale is left to the caller, if it is not given.
  static Job<W> FakeQuantize(const Operand& x, const Scheme& scheme,
                             const QuantizeOptions<W>& options);
  static Job<W> Quantize(const Operand& x, const Scheme& scheme, const QuantizeOptions<W>& options,
                         const Scales<W>& used);
  static Job<W> Dequantize(const Operand& out, const Scheme& scheme, const Scales<const W>& scales);

  // Where the gradients of the `given` scales go.
  static Sums<W> Gradients(const Shape& x, const Scheme& scheme, const Scales<const W>& given,
                           const Scales<W>& gradients);

  // With no `range`, the abs-max.
  static Job<W> Levels(const Operand& x, const OptionalView<const W>& range,
                       const AbsMaxQuantOptions& options);
  static Job<W> DequantizeLevels(const Operand& x, const LevelRanges<W>& ranges);

  // Throws if the plan's arrays, which must be in host memory, hold a value that it forbids.
  static void CheckValues(const Job<W>& job, bool allow_nan_scale = false);
};

// The shape of one range for the tensor, or of one for each channel.
Shape RangeShape(const Shape& shape, std::optional<int> axis);

}  // namespace fakequant::internal
