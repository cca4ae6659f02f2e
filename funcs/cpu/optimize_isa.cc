// Compiled once for each instruction set, under the same rules as isa.cc. No sum crosses lanes, so
// the width of a packet changes no result.

#include "funcs/cpu/optimize.h"
#include "funcs/cpu/packet.h"
#include "funcs/math/transform.h"

namespace fakequant::FAKEQUANT_BACKEND {
namespace {

using V = Packet<float>;
constexpr int kSize = kLanes<float>;
// A lane is a row in the sweep, and a candidate in the search.
constexpr int kWidth = kSweptRows, kPackets = kWidth / kSize;

FQ_INLINE int64_t Fewer(int64_t a, int64_t b) { return a < b ? a : b; }
FQ_INLINE V At(const float* lanes, int64_t packet) {
  return LoadVector<V>(lanes + packet * kSize, kSize);
}
FQ_INLINE void Put(float* lanes, int64_t packet, V values) {
  StoreVector(lanes + packet * kSize, values, kSize);
}

struct NoDraws {
  static FQ_INLINE void Draw(BitsOf<V> (&draws)[kPackets]) {
    FQ_EACH(i, kPackets) draws[i] = BitsOf<V>{};
  }
};

template <typename StepOf>
FQ_INLINE void Round(V (&values)[kPackets], const ElementPlan<float>& element, StepOf step) {
  const Branches& branches = element.branches;
  ScaleEach(values, branches, step);
  RoundEach<true>(values, branches, element, NoDraws{}, /*bounded=*/true);
  BoundEach(values, branches, element, step);
  if (branches.output == Output::kPaddleValue) {
    FQ_EACH(i, kPackets) values[i] = PaddleValue(values[i], step(i).to_value, branches, element);
  } else {
    FQ_EACH(i, kPackets) values[i] = values[i] * step(i).to_value;
  }
}

FQ_INLINE Step<V> StepFor(const ScalePlan<float>& plan, V scale, V zero_point) {
  return SolveStep<V>(
      plan, KeysOf<V>{}, KeysOf<V>{}, GivenTensorScale(plan),
      [&](const float* array) { return array == plan.zero_point.data ? zero_point : scale; });
}

class GroupSearch {
 public:
  struct Choice {
    float scale, zero_point;
    double error;
  };

  GroupSearch(const WeightJob& weight, const float* importance, int64_t group, Choice given)
      : weight_(weight),
        importance_(importance),
        row_(group / weight.columns * weight.tile_rows),
        col_(group % weight.columns * weight.tile_cols),
        best_(given),
        unit_(1 / Max(Abs(given.scale), 0x1p-100F)) {
    // As it is, since it need not lie in the scale's format.
    Step<V> steps[kPackets];
    const Step<V> step =
        StepFor(weight.job.scales, Splat<V>(given.scale), Splat<V>(given.zero_point));
    FQ_EACH(i, kPackets) steps[i] = step;
    double errors[kWidth] = {};
    Measure(steps, errors);
    best_.error = errors[0];
  }

  const Choice& best() const { return best_; }

  // Tries `from`'s scale times `first`, `first` * `ratio`, ... The zero point moves so that the
  // code `fixed` keeps its value, and then by `shift`.
  void Try(Choice from, float first, float ratio, float fixed, float shift) {
    const ScalePlan<float>& plan = weight_.job.scales;
    float factors[kWidth];
    for (int i = 0; i < kWidth; ++i) factors[i] = i == 0 ? first : factors[i - 1] * ratio;
    Step<V> steps[kPackets];
    FQ_EACH(i, kPackets) {
      const V factor = At(factors, i);
      V scale = from.scale * factor, zero_point{};
      if (plan.method != ScaleMethod::kPaddle && !HasTwoLevels(plan)) {
        const V size = IntoScaleFormat(Abs(scale), plan);
        scale = scale < 0 ? -size : size;
      }
      if (plan.zero_point.data != nullptr) {
        zero_point = RoundEvenInteger(fixed + (from.zero_point - fixed) / factor) + shift;
        zero_point = ClampTo(zero_point, plan.low, plan.high);
      }
      steps[i] = StepFor(plan, scale, zero_point);
    }
    double errors[kWidth] = {};
    Measure(steps, errors);
    for (int i = 0; i < kWidth; ++i) {
      const Step<V>& step = steps[i / kSize];
      if (errors[i] < best_.error) {
        best_ = {step.to_value[i % kSize], step.zero_point[i % kSize], errors[i]};
      }
    }
  }

 private:
  __attribute__((noinline)) void Measure(const Step<V> (&steps)[kPackets],
                                         double (&errors)[kWidth]) const {
    const ElementPlan<float>& element = weight_.job.element;
    const int64_t end = Fewer(col_ + weight_.tile_cols, weight_.cols);
    for (int64_t row = row_; row < Fewer(row_ + weight_.tile_rows, weight_.rows); ++row) {
      const float* const x = weight_.weight + row * weight_.cols;
      const float* const importance = importance_ + row / weight_.part_rows * weight_.cols;
      V sums[kPackets] = {};
      for (int64_t col = col_; col < end; ++col) {
        V values[kPackets];
        FQ_EACH(i, kPackets) values[i] = Splat<V>(x[col]);
        Round(values, element, [&](int i) -> const Step<V>& { return steps[i]; });
        FQ_EACH(i, kPackets) {
          const V error = (values[i] - x[col]) * unit_;
          sums[i] += error * error * importance[col];
        }
      }
      float lanes[kWidth];
      FQ_EACH(i, kPackets) Put(lanes, i, sums[i]);
      for (int i = 0; i < kWidth; ++i) errors[i] += lanes[i];
    }
  }

  const WeightJob& weight_;
  const float* importance_;
  int64_t row_, col_;
  Choice best_;
  // Errors count in steps, so that their squares neither overflow nor vanish.
  float unit_;
};

void Search(const WeightJob& weight, const float* importance, int64_t group, float* scale,
            float* zero_point) {
  const ScalePlan<float>& plan = weight.job.scales;
  const GroupSearch::Choice given = {scale[group], zero_point ? zero_point[group] : 0, 0};
  GroupSearch search(weight, importance, group, given);
  if (search.best().error == 0) return;
  // 32 of these steps make an octave, and 32 of the fine ones make two of these.
  constexpr float kStep = 1.0218971F, kFine = 1.0013547F;
  const float middle = (plan.low + plan.high) / 2;
  const auto octave = [&](float first) {
    search.Try(given, first, kStep, middle, 0);
    if (plan.scale.either_sign) search.Try(given, -first, kStep, middle, 0);
    if (zero_point == nullptr) return;
    for (const float end : {plan.low, plan.high}) search.Try(given, first, kStep, end, 0);
    for (const float shift : {-1.0F, 1.0F}) search.Try(given, first, kStep, middle, shift);
  };
  octave(0.5F);
  // Only a search that is still gaining at the end of an octave goes on down.
  if (Abs(search.best().scale) < 0.6F * Abs(given.scale)) octave(0.25F);
  octave(kStep);
  const GroupSearch::Choice coarse = search.best();
  // e8m0 and e4m3 have nothing between the steps.
  if (plan.method != ScaleMethod::kPowerOfTwo && !HasTwoLevels(plan)) {
    search.Try(coarse, 1 / kStep, kFine, coarse.zero_point, 0);
  }
  scale[group] = search.best().scale;
  if (zero_point != nullptr) zero_point[group] = search.best().zero_point;
}

void SweepRows(const WeightJob& weight, const Sweep& sweep) {
  const ScalePlan<float>& plan = weight.job.scales;
  const int64_t cols = weight.cols;
  float* const errors = sweep.scratch;
  float* const steps = errors + cols * kWidth;
  // Spare lanes repeat the last row.
  const auto row_of = [&](int lane) { return sweep.first_row + Fewer(lane, sweep.rows - 1); };
  const float* const scales = plan.range.data != nullptr ? plan.range.data : plan.scale.data;
  for (int64_t column = 0; column < weight.columns; ++column) {
    float scale[kWidth], zero_point[kWidth] = {};
    for (int lane = 0; lane < kWidth; ++lane) {
      const int64_t group = row_of(lane) / weight.tile_rows * weight.columns + column;
      scale[lane] = scales[group];
      if (plan.zero_point.data != nullptr) zero_point[lane] = plan.zero_point.data[group];
    }
    FQ_EACH(i, kPackets) {
      const Step<V> step = StepFor(plan, At(scale, i), At(zero_point, i));
      __builtin_memcpy(steps + (column * kPackets + i) * 3 * kSize, &step, sizeof(step));
    }
  }
  for (int64_t turn = 0; turn < cols; ++turn) {
    const int64_t col = sweep.order[turn];
    const float* const gains = sweep.gains + turn * cols;
    float lanes[kWidth];
    for (int lane = 0; lane < kWidth; ++lane)
      lanes[lane] = weight.weight[row_of(lane) * cols + col];
    V values[kPackets] = {};
    for (int64_t earlier = 0; earlier < turn; ++earlier) {
      FQ_EACH(i, kPackets) values[i] += At(errors + earlier * kWidth, i) * gains[earlier];
    }
    FQ_EACH(i, kPackets) values[i] += At(lanes, i);
    const float* const own = steps + col / weight.tile_cols * 3 * kWidth;
    Round(values, weight.job.element, [&](int i) {
      return Step<V>{At(own, 3 * i), At(own, 3 * i + 1), At(own, 3 * i + 2)};
    });
    FQ_EACH(i, kPackets) {
      Put(errors + turn * kWidth, i, At(lanes, i) - values[i]);
      Put(lanes, i, values[i]);
    }
    for (int lane = 0; lane < sweep.rows; ++lane)
      sweep.out[row_of(lane) * cols + col] = lanes[lane];
  }
}

// Pairs that lie kSpan lanes apart.
template <size_t kSpan, size_t... kLane>
FQ_INLINE V Butterfly(V x, std::index_sequence<kLane...> /*lanes*/) {
  const BitsOf<V> bits = ToBits(x), signs = {((kLane & kSpan) != 0 ? 0x80000000U : 0U)...};
  return BitCast<V>(Shuffle<(kLane ^ kSpan) % kSize...>(bits, bits)) + BitCast<V>(bits ^ signs);
}

void Hadamard(const float* x, int64_t size, int64_t block, int64_t inner, float factor,
              float* out) {
  const auto each_packet = [](int64_t length, auto visit) {
    int64_t at = 0;
    for (; at + kSize <= length; at += kSize) visit(at, kSize);
    if (at < length) visit(at, static_cast<int>(length - at));
  };
  const int64_t in_packet = inner == 1 ? Fewer(block, kSize) : 1;
  each_packet(size, [&](int64_t at, int count) {
    constexpr std::make_index_sequence<kSize> kEach;
    V values = LoadVector<V>(x + at, count);
    if (in_packet > 1) values = Butterfly<1>(values, kEach);
    if (in_packet > 2) values = Butterfly<2>(values, kEach);
    if (in_packet > 4) values = Butterfly<4>(values, kEach);
    if (in_packet > 8) values = Butterfly<8>(values, kEach);
    StoreVector(out + at, in_packet == block ? values * factor : values, count);
  });
  for (int64_t half = in_packet; half < block; half *= 2) {
    const int64_t span = half * inner;
    const float last = 2 * half == block ? factor : 1;
    for (float* run = out; run < out + size; run += 2 * span) {
      each_packet(span, [&](int64_t at, int count) {
        const V a = LoadVector<V>(run + at, count), b = LoadVector<V>(run + span + at, count);
        StoreVector(run + at, (a + b) * last, count);
        StoreVector(run + span + at, (a - b) * last, count);
      });
    }
  }
}

}  // namespace

OptimizeKernels Optimizers() { return {Search, SweepRows, Hadamard}; }

}  // namespace fakequant::FAKEQUANT_BACKEND
