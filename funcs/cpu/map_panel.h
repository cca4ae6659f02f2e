#pragma once

// Transforms each element of a panel with its group's step.

#include "funcs/cpu/access.h"
#include "funcs/cpu/columns.h"
#include "funcs/cpu/draws.h"
#include "funcs/cpu/hot_branches.h"
#include "funcs/cpu/prefetch.h"
#include "funcs/math/transform.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Elements [begin, end) of the row that starts at `start`.
struct Span {
  int64_t start, begin, end;
  // Addresses that lie as far ahead of element 0 as a pass should fetch.
  uintptr_t input_ahead, output_ahead;
  // Those from `begin` on.
  const uint32_t* draws;
};

template <typename T, int kPackets>
FQ_INLINE void PrefetchFor(const Span& span, int64_t col) {
  constexpr int64_t kBytes = kPackets * kLanes<ScaleType<T>> * sizeof(T);
  Prefetch<kBytes>(span.input_ahead + (span.start + col) * sizeof(T));
  Prefetch<kBytes>(span.output_ahead + (span.start + col) * sizeof(T));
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

// `count` elements of each of N packets, from column `col` on.
template <typename T, int N, bool kFull, typename AnyBranches, typename Steps>
FQ_INLINE void MapPackets(const AnyBranches& branches, const Job<ScaleType<T>>& job,
                          const Span& span, int64_t col, int count, const Steps& steps,
                          Subnormals subnormals) {
  const PacketAccess<T, N> access = {
      span.start + col, count, span.draws + (col - span.begin),
      branches.output == Output::kValue && subnormals == Subnormals::kLiftedAndLowered};
  Packet<ScaleType<T>> values[N];
  Read<std::is_same_v<AnyBranches, Branches>>(job, access, values);
  if (__builtin_expect(Lifts<T>(branches, subnormals), 0))
    FQ_EACH(i, N) values[i] = Lift(values[i]);
  TransformAlong<kFull>(branches, job, access, StepsFrom<Steps>{steps, col}, values);
}

// From column `col` on, a packet at a time.
template <typename T, bool kFull, typename AnyBranches, typename Steps>
FQ_INLINE void MapRest(const AnyBranches& branches, const Job<ScaleType<T>>& job, const Span& span,
                       int64_t col, const Steps& steps, Subnormals subnormals) {
  constexpr int64_t kSize = kLanes<ScaleType<T>>;
  const bool has_codes = kFull && (job.reads_codes || branches.output == Output::kCode);
  for (; col < span.end; col += kSize) {
    if (!has_codes) PrefetchFor<T, 1>(span, col);
    const auto count = static_cast<int>(span.end - col < kSize ? span.end - col : kSize);
    MapPackets<T, 1, kFull>(branches, job, span, col, count, steps, subnormals);
  }
}

// Any job.
template <typename T, typename Steps>
void MapAnySpan(const Job<ScaleType<T>>& __restrict job, const Span& __restrict span,
                const Steps& __restrict steps, Subnormals subnormals) {
  MapRest<T, true>(job.element.branches, job, span, span.begin, steps, subnormals);
}

// One packet's chain of dependent steps is too long to keep the vector units busy. Returns the
// first column that is left.
template <typename T, bool kFull, typename Fixed, typename Steps>
FQ_INLINE int64_t MapPairs(const Job<ScaleType<T>>& job, const Span& span, const Steps& steps,
                           Subnormals subnormals) {
  constexpr int64_t kSize = kLanes<ScaleType<T>>;
  int64_t col = span.begin;
  for (; col + 2 * kSize <= span.end; col += 2 * kSize) {
    PrefetchFor<T, 2>(span, col);
    MapPackets<T, 2, kFull>(Fixed{}, job, span, col, kSize, steps, subnormals);
  }
  return col;
}

// A job that takes these branches. With no test in the loop, its constants stay in registers.
template <typename T, typename Steps, typename Fixed>
void MapHotSpan(const Job<ScaleType<T>>& __restrict job, const Span& whole, const Steps& source,
                Subnormals subnormals) {
  constexpr bool kFull = Fixed::rounder == Rounder::kStochastic || Fixed::rounder == Rounder::kBook;
  const Steps steps = source;
  const Span span = whole;
  // Testing for subnormals inside the usual loop would cost it a tenth.
  const int64_t col = Lifts<T>(Fixed{}, subnormals)
                          ? MapPairs<T, kFull, Fixed>(job, span, steps, subnormals)
                          : MapPairs<T, kFull, Fixed>(job, span, steps, Subnormals::kKept);
  MapRest<T, kFull>(Fixed{}, job, span, col, steps, subnormals);
}

template <typename T, typename Steps>
class SpanMapper {
  using W = ScaleType<T>;

 public:
  SpanMapper(const Job<W>& job, const Tables<W>& tables)
      : job_(job), subnormals_(tables.subnormals) {
    // float64 is for checking results, and does not repay the compile time.
    if constexpr (!std::is_same_v<T, double>) {
      if (job.reads_codes) return;
      VisitHotBranches(job.element.branches, tables.may_overflow,
                       [&](auto fixed) { map_ = MapHotSpan<T, Steps, decltype(fixed)>; });
    }
  }

  FQ_INLINE void operator()(const Span& whole, const Steps& steps) const {
    WithDraws(job_, whole, [&](const Span& span) { map_(job_, span, steps, subnormals_); });
  }

 private:
  const Job<W>& job_;
  Subnormals subnormals_;
  decltype(&MapAnySpan<T, Steps>) map_ = MapAnySpan<T, Steps>;
};

template <typename T>
void MapPanel(const Job<ScaleType<T>>& job, const Panel& panel, bool reduced,
              const Tables<ScaleType<T>>& tables) {
  using W = ScaleType<T>;
  const int64_t stream = StreamAhead<T>(panel) * int64_t{sizeof(T)};
  // After a reduction x is in cache, and the time is better spent fetching the next panel's.
  const int64_t next = panel.cols * int64_t{sizeof(T)};
  const WideRows wide =
      panel.by_column ? Widen(panel) : WideRows{panel.rows, panel.cols, panel.stride, 0};
  const auto span = [&](int64_t row, int64_t begin, int64_t end) {
    return Span{panel.offset + row * wide.stride,
                begin,
                end,
                AddressOf(job.x, reduced && panel.rows == 1 ? next : stream),
                AddressOf(job.out, stream),
                nullptr};
  };
  if (panel.by_column) {
    const SpanMapper<T, ColumnSteps<W>> map(job, tables);
    for (int64_t row = 0; row < wide.rows; ++row) map(span(row, 0, wide.cols), {tables});
    if (wide.rest > 0) map(span(wide.rows, 0, wide.rest), {tables});
    return;
  }
  const SpanMapper<T, RunSteps<W>> map(job, tables);
  const bool whole_packets = panel.run >= kLanes<W> && (panel.run & (panel.run - 1)) == 0;
  for (int64_t row = 0; row < panel.rows; ++row) {
    if (whole_packets) {
      map(span(row, 0, panel.cols), {tables, 0, __builtin_ctzll(panel.run)});
      continue;
    }
    for (int64_t group = 0, col = 0; group < panel.groups; ++group, col += panel.run) {
      const int64_t end = panel.cols - col < panel.run ? panel.cols : col + panel.run;
      map(span(row, col, end), {tables, group, kOneRun});
    }
  }
}

}  // namespace fakequant::FAKEQUANT_BACKEND
