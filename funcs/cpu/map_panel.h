#pragma once

// Transforms each element of a panel with its group's step.

#include "funcs/cpu/access.h"
#include "funcs/cpu/columns.h"
#include "funcs/cpu/draws.h"
#include "funcs/cpu/hot_branches.h"
#include "funcs/cpu/prefetch.h"
#include "funcs/math/transform.h"
#include "funcs/math/usual_scales.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Elements [begin, end) of the row that starts at `start`.
struct Span {
  int64_t start, begin, end;
  // Addresses that lie as far ahead of element 0 as a pass should fetch.
  uintptr_t input_ahead, output_ahead;
  // Those from `begin` on.
  const uint32_t* draws;
};

// Of elements of type In, which become ones of type Out.
template <int kCount, typename In, typename Out = In>
FQ_INLINE void PrefetchFor(const Span& span, int64_t col) {
  Prefetch<kCount * sizeof(In)>(span.input_ahead + (span.start + col) * sizeof(In));
  Prefetch<kCount * sizeof(Out)>(span.output_ahead + (span.start + col) * sizeof(Out));
}

// Calls visit(span), in parts that have their draws if the job is stochastic.
template <typename W, typename Visit>
FQ_INLINE void WithDraws(const Job<W>& job, Span span, const Visit& visit) {
  Draws batch;
  span.draws = reinterpret_cast<const uint32_t*>(batch.pairs);
  if (!IsStochastic(job)) return visit(span);
  for (const int64_t end = span.end; span.begin < end; span.begin = span.end) {
    span.end = end - span.begin < kDrawBatch ? end : span.begin + kDrawBatch;
    span.draws = Draw(SeedOf(job.random), job.random.offset + span.start + span.begin,
                      span.end - span.begin, batch);
    visit(span);
  }
}

template <typename T, typename AnyBranches>
FQ_INLINE bool Lifts(const AnyBranches& branches, Subnormals subnormals) {
  // The tests of the branches take the code out of the loops that cannot need it.
  return kHasSlowSubnormals<T> && branches.scaling != Scaling::kNone &&
         branches.rounder != Rounder::kAwayInteger && branches.rounder != Rounder::kBook &&
         subnormals >= Subnormals::kLifted;
}

// A span's packets under these branches, N at a time.
template <typename T, bool kFull, typename AnyBranches, typename Steps>
struct PacketMapper {
  using V = Packet<ScaleType<T>>;
  static constexpr int64_t kSize = kLanes<ScaleType<T>>;

  const AnyBranches& branches;
  const Job<ScaleType<T>>& job;
  const Span& span;
  const Steps& steps;
  Subnormals subnormals;

  template <int N>
  FQ_INLINE PacketAccess<T, N> At(int64_t col, int count = kSize) const {
    return {span.start + col, count, span.draws + (col - span.begin),
            branches.output == Output::kValue && subnormals == Subnormals::kLiftedAndLowered};
  }

  template <int N>
  FQ_INLINE void Start(int64_t col, int count, V (&values)[N]) const {
    Read<kFull>(branches, job, At<N>(col, count), values);
    if (__builtin_expect(Lifts<T>(branches, subnormals), 0))
      FQ_EACH(i, N) values[i] = Lift(values[i]);
    ScaleEach(values, branches, StepsFrom<Steps>{steps, col});
  }

  FQ_INLINE void OneByOne(bool prefetches) const {
    for (int64_t col = span.begin; col < span.end; col += kSize) {
      if (prefetches) PrefetchFor<kSize, T>(span, col);
      const auto count = static_cast<int>(span.end - col < kSize ? span.end - col : kSize);
      V values[1];
      Start(col, count, values);
      FinishEach<kFull>(branches, job, At<1>(col, count), StepsFrom<Steps>{steps, col}, values);
    }
  }

  // As far as whole pairs go. A packet's chain of dependent steps is longer than a processor looks
  // ahead, so each turn starts one pair, finishes the last, and stores the one before that.
  FQ_INLINE void InPairs() const {
    using In = std::conditional_t<AnyBranches::reads_codes, uint8_t, T>;
    using Out = std::conditional_t<AnyBranches::output == Output::kCode, uint8_t, T>;
    constexpr bool kStoresLate = sizeof(Out) == 2;
    const int64_t last = span.end - (span.end - span.begin) % (2 * kSize) - 2 * kSize;
    V next[2];
    Start(span.begin, kSize, next);
    // Its first store is of zeros, to a place that has been read and is written again.
    HeldPair<T> held = {At<2>(span.begin), {}};
    for (int64_t col = span.begin; col <= last; col += 2 * kSize) {
      PrefetchFor<2 * kSize, In, Out>(span, col);
      V values[2] = {next[0], next[1]};
      Start(col < last ? col + 2 * kSize : last, kSize, next);
      const StepsFrom<Steps> own = {steps, col};
      if constexpr (kStoresLate) {
        FinishEach<kFull>(branches, job, LateAccess<T>{At<2>(col), held}, own, values);
      } else {
        FinishEach<kFull>(branches, job, At<2>(col), own, values);
      }
    }
    if (kStoresLate) held.access.Store(job.out, held.values);
  }
};

// Any job.
template <typename T, typename Steps>
void MapAnySpan(const Job<ScaleType<T>>& __restrict job, const Span& __restrict span,
                const Steps& __restrict steps) {
  Branches branches = job.element.branches;
  branches.tame = kTames && steps.tables.tame;
  PacketMapper<T, true, Branches, Steps>{branches, job, span, steps, steps.tables.subnormals}
      .OneByOne(!branches.reads_codes && branches.output != Output::kCode);
}

template <typename T, typename Fixed, typename Steps>
FQ_INLINE void MapPairs(const Job<ScaleType<T>>& job, const Span& span, const Steps& steps,
                        Subnormals subnormals) {
  PacketMapper<T, Fixed::is_full, Fixed, Steps>{{}, job, span, steps, subnormals}.InPairs();
}

// A job that takes these branches. With no test in the loop, its constants stay in registers.
template <typename T, typename Steps, typename Fixed>
void MapHotSpan(const Job<ScaleType<T>>& any_job, const Span& whole, const Steps& source) {
  // Copies, which the compiler knows that no store changes.
  const Steps steps = source;
  Span span = whole;
  Job<ScaleType<T>> job = any_job;
  Fixed::Describe(job, Pin{});
  const Subnormals subnormals = steps.tables.subnormals;
  constexpr bool kTamed = kTames && Fixed::tames;
  using Usual = typename Fixed::template Tame<kTamed>;
  const int64_t rest = (span.end - span.begin) % (2 * kLanes<ScaleType<T>>);
  if (rest == span.end - span.begin) {
    // There is no pair.
  } else if (Lifts<T>(Fixed{}, subnormals) || (kTamed && !steps.tables.tame)) {
    MapPairs<T, Fixed>(job, span, steps, subnormals);
  } else if (Fixed::has_extras && (job.element.keeps_non_finite || job.mask != nullptr)) {
    MapPairs<T, Usual>(job, span, steps, Subnormals::kKept);
  } else {
    job.element.keeps_non_finite = false;
    if (Fixed::has_extras) job.mask = nullptr;
    MapPairs<T, Usual>(job, span, steps, Subnormals::kKept);
  }
  if (rest == 0) return;
  span.draws += span.end - rest - span.begin;
  span.begin = span.end - rest;
  MapAnySpan<T>(any_job, Span(span), source);
}

template <typename T, typename Steps>
class SpanMapper {
  using W = ScaleType<T>;

 public:
  SpanMapper(const Job<W>& job, const Tables<W>& tables) : job_(job) {
    // float64 is for checking results, and does not repay the compile time.
    if constexpr (!std::is_same_v<T, double>) {
      if (job.element.coding.bytes > 1) return;
      VisitHotBranches<std::is_same_v<Steps, ColumnSteps<W>>>(
          job.element.branches, tables.may_overflow,
          [&](auto fixed) { map_ = MapHotSpan<T, Steps, decltype(fixed)>; });
    }
  }

  FQ_INLINE void operator()(const Span& whole, const Steps& steps) const {
    WithDraws(job_, whole, [&](const Span& span) { map_(job_, span, steps); });
  }

 private:
  const Job<W>& job_;
  decltype(&MapAnySpan<T, Steps>) map_ = MapAnySpan<T, Steps>;
};

template <typename T>
void MapPanel(const Job<ScaleType<T>>& job, const Panel& panel, bool reduced,
              const Tables<ScaleType<T>>& tables) {
  using W = ScaleType<T>;
  const Branches& branches = job.element.branches;
  const int64_t in_bytes = branches.reads_codes ? job.element.coding.bytes : sizeof(T);
  const int64_t out_bytes = branches.output == Output::kCode ? job.element.coding.bytes : sizeof(T);
  const int64_t stream = StreamAhead<T>(panel);
  // After a reduction x is in cache, and the time is better spent fetching the next panel's.
  const int64_t ahead = reduced && panel.rows == 1 ? panel.cols : stream;
  const WideRows wide =
      panel.by_column ? Widen(panel) : WideRows{panel.rows, panel.cols, panel.stride, 0};
  const auto span = [&](int64_t row, int64_t begin, int64_t end) {
    return Span{
        panel.offset + row * wide.stride,       begin,  end, AddressOf(job.x, ahead * in_bytes),
        AddressOf(job.out, stream * out_bytes), nullptr};
  };
  if (panel.by_column) {
    const SpanMapper<T, ColumnSteps<W>> map(job, tables);
    for (int64_t row = 0; row < wide.rows; ++row) map(span(row, 0, wide.cols), {tables});
    if (wide.rest > 0) map(span(wide.rows, 0, wide.rest), {tables});
    return;
  }
  const SpanMapper<T, RunSteps<W>> map(job, tables);
  const bool whole_packets = panel.run >= kShortestRun && (panel.run & (panel.run - 1)) == 0;
  const Stretches stretches = StretchesOf(panel);
  for (int64_t row = 0; row < panel.rows; ++row) {
    Span stretch = span(row, 0, stretches.cols);
    for (int64_t first = 0; first < panel.groups; first += stretches.groups) {
      if (whole_packets) {
        map(stretch, {tables, first, __builtin_ctzll(panel.run)});
      } else {
        Span run = stretch;
        for (int64_t group = first; run.begin < stretch.end; ++group, run.begin = run.end) {
          run.end = stretch.end - run.begin < panel.run ? stretch.end : run.begin + panel.run;
          map(run, {tables, group, kOneRun});
        }
      }
      stretch.start += stretches.cols;
    }
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND
