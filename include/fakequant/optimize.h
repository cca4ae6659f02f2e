#pragma once

// Functors that lose less of a weight than rounding to nearest does. They run on the CPU in float,
// with the same bits for any instruction set and number of threads.
//
// A weight is a matrix (outputs, inputs) of finite values. Its rows may form G equal parts that
// have inputs of their own, as a grouped convolution's do.

#include <cstdint>

#include "fakequant/functors.h"

namespace fakequant {

// Replaces each group's scale or range, and its zero point, by those that leave the least sum of
// importance * error^2. `importance` is (G, inputs). It tries values of the scale's format from a
// quarter of the given one to twice it, and of both signs if the scheme allows. A tie keeps the
// given one, and the tensor's scale stays.
struct FAKEQUANT_API ScaleSearchFunctor {
  void operator()(const CPUContext& context, const TensorView<const float>& weight,
                  const TensorView<const float>& importance, const Scheme& scheme,
                  const Scales<float>& scales) const;
};

// How the errors of a row's rounded elements move those that follow.
struct Feedback {
  // (G, inputs): the columns, in the order of their turns.
  TensorView<const int64_t> order;
  // (G, inputs, inputs), by turns. Only what lies below the diagonal is read.
  TensorView<const float> gains;
};

// GPTQ's sweep, with given scales. In each row, with w and out in the order of turns:
//
//   out[j] = round(w[j] + sum over i < j of gains[j][i] * (w[i] - out[i]))
//
// For the inputs' Hessian in that order, the gains are L' of L * D * L' with L upper unit
// triangular. `out` is the weight itself, or apart from it.
struct FAKEQUANT_API GptqFunctor {
  void operator()(const CPUContext& context, const TensorView<const float>& weight,
                  const Feedback& feedback, const Scheme& scheme, const Scales<const float>& scales,
                  const TensorView<float>& out) const;
};

// Multiplies each run of `block` values along `axis` by Sylvester's Hadamard matrix over
// sqrt(block), which is its own inverse. `block` is a power of two that divides the axis. Sums and
// differences go from neighbours to the farthest pairs, and the factor comes last. `out` is x
// itself, or apart from it.
struct FAKEQUANT_API HadamardFunctor {
  void operator()(const CPUContext& context, const TensorView<const float>& x, int axis,
                  int64_t block, const TensorView<float>& out) const;
};

// The transform along the last axis, FakeQuantizeFunctor with computed scales, and the transform
// again. Where each row has scales of its own, that is one trip to memory.
struct FAKEQUANT_API RotatedFakeQuantizeFunctor {
  void operator()(const CPUContext& context, const TensorView<const float>& x, int64_t block,
                  const Scheme& scheme, const TensorView<float>& out) const;
};

}  // namespace fakequant
