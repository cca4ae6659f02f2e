#pragma once

// A backend's last lines: include this after its traversals (see funcs/functors/run.h), then name
// its context in FAKEQUANT_INSTANTIATE, inside namespace fakequant.

#include "funcs/calibration/histogram_body.h"
#include "funcs/functors/functor_bodies.h"
#include "funcs/functors/learned_bodies.h"
#include "funcs/functors/packing_bodies.h"
#include "funcs/functors/paddle_functor_bodies.h"
#include "funcs/functors/requantize_body.h"
#include "funcs/observer/observer_bodies.h"

#define FAKEQUANT_INSTANTIATE_DTYPE(Context, T)                   \
  template struct FindAbsMaxFunctor<Context, T>;                  \
  template struct FindChannelAbsMaxFunctor<Context, T>;           \
  template struct FindMovingAverageAbsMaxFunctor<Context, T>;     \
  template struct FindRangeAbsMaxFunctor<Context, T>;             \
  template struct ClipAndFakeQuantFunctor<Context, T>;            \
  template struct ClipAndFakeQuantDequantFunctor<Context, T>;     \
  template struct ChannelClipAndFakeQuantFunctor<Context, T>;     \
  template struct ChannelClipFakeQuantDequantFunctor<Context, T>; \
  template struct AbsMaxFakeQuantFunctor<Context, T>;             \
  template struct DequantizeLevelsFunctor<Context, T>;            \
  template struct internal::ObserveFunctor<Context, T>;           \
  template struct internal::RecallFunctor<Context, T>;            \
  template struct HistogramFunctor<Context, T>;                   \
  template struct CastFunctor<Context, T>;                        \
  template struct FakeQuantizeFunctor<Context, T>;                \
  template struct ClippedGradientFunctor<Context, T>;             \
  template struct MaskedGradientFunctor<Context, T>;              \
  template struct LearnedGradientFunctor<Context, T>;             \
  template struct QuantizeFunctor<Context, T>;                    \
  template struct DequantizeFunctor<Context, T>

#define FAKEQUANT_INSTANTIATE(Context)            \
  template struct internal::FoldFunctor<Context>; \
  template struct RequantizeFunctor<Context>;     \
  template struct PackFunctor<Context>;           \
  template struct UnpackFunctor<Context>;         \
  FAKEQUANT_INSTANTIATE_DTYPE(Context, float16);  \
  FAKEQUANT_INSTANTIATE_DTYPE(Context, bfloat16); \
  FAKEQUANT_INSTANTIATE_DTYPE(Context, float);    \
  FAKEQUANT_INSTANTIATE_DTYPE(Context, double)
