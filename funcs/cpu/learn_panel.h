#pragma once

// The gradient of each element of a panel, and the panel's partial sums: see
// funcs/plan/sum_order.h.

#include "funcs/cpu/map_panel.h"
#include "funcs/math/learned.h"

namespace fakequant::FAKEQUANT_BACKEND {

// Where a span's terms are added. From column `first` on, each 2^shift columns share kSumLanes
// entries of the lane tables.
struct LaneMap {
  int64_t first;
  int shift;
  int64_t entry;

  FQ_INLINE int64_t operator()(int64_t col) const {
    return entry + ((col - first) >> shift) * kSumLanes + ((col - first) & (kSumLanes - 1));
  }
};

// The shifts that give each column its own entry, and each chunk its own lanes.
constexpr int kEachColumn = __builtin_ctzll(kSumLanes);
constexpr int kEachChunk = __builtin_ctzll(kSumLanes * kLinesAlong);

template <typename T, int N, typename AnyBranches, typename Steps>
FQ_INLINE void LearnPackets(const AnyBranches& branches, const LearnedJob<ScaleType<T>>& learned,
                            const Span& span, int64_t col, int count, const Steps& steps,
                            const LaneMap& map, LaneTables<ScaleType<T>>& lanes) {
  using W = ScaleType<T>;
  using V = Packet<W>;
  constexpr int kSize = kLanes<W>;
  const Job<W>& job = learned.job;
  PrefetchFor<N * kSize, T>(span, col);
  // The gradient is fetched as far ahead as x is.
  const uintptr_t upstream = AddressOf(job.out_grad, 0) + (span.input_ahead - AddressOf(job.x, 0));
  Prefetch<N * kSize * sizeof(T)>(upstream + (span.start + col) * sizeof(T));

  const PacketAccess<T, N> access = {span.start + col, count, span.draws + (col - span.begin)};
  V x[N];
  V gradients[N];
  access.Load(job.x, x);
  access.Load(job.out_grad, gradients);
  // Past `count` the gradient reads as 0, so those lanes add nothing.
  const auto adder = [entry = map(col)](W* table) {
    return [sums = table + entry](int i, V term) {
      StoreVector(sums + i * kSize, LoadPacket(sums + i * kSize, kSize) + term, kSize);
    };
  };
  LearnAlong(branches, learned, access, StepsFrom<Steps>{steps, col}, x, gradients,
             adder(lanes.scale), adder(lanes.zero_point));
  access.Store(job.out, gradients);
}

// Any job, and any length.
template <typename T, typename Steps>
__attribute__((noinline)) void LearnAnySpan(const LearnedJob<ScaleType<T>>& __restrict learned,
                                            const Span& span, const Steps& steps,
                                            const LaneMap& map, LaneTables<ScaleType<T>>& lanes) {
  constexpr int64_t kSize = kLanes<ScaleType<T>>;
  for (int64_t col = span.begin; col < span.end; col += kSize) {
    const auto count = static_cast<int>(span.end - col < kSize ? span.end - col : kSize);
    LearnPackets<T, 1>(learned.job.element.branches, learned, span, col, count, steps, map, lanes);
  }
}

// A job that takes these branches: see MapHotSpan.
template <typename T, typename Steps, typename Fixed>
void LearnHotSpan(const LearnedJob<ScaleType<T>>& __restrict learned, const Span& whole,
                  const Steps& source, const LaneMap& lane_map,
                  LaneTables<ScaleType<T>>& __restrict lanes) {
  constexpr int64_t kSize = kLanes<ScaleType<T>>;
  constexpr int kPackets = 2;
  static_assert(kSumLanes % (kPackets * kSize) == 0);
  const Steps steps = source;
  const LaneMap map = lane_map;
  Span span = whole;
  for (; span.begin + kPackets * kSize <= span.end; span.begin += kPackets * kSize) {
    LearnPackets<T, kPackets>(Fixed{}, learned, span, span.begin, kSize, steps, map, lanes);
  }
  if (span.begin < span.end) LearnAnySpan<T>(learned, Span(span), source, lane_map, lanes);
}

// Leaves the sum of each `width` entries at the table's start.
template <typename W>
void AddLanes(W* table, int64_t entries, int64_t width) {
  constexpr int kSize = kLanes<W>;
  for (; width > 1; width /= 2, entries /= 2) {
    for (int64_t i = 0; i < entries; i += 2 * kSize) {
      const Packet<W> sums =
          SumOfPairs(LoadPacket(table + i, kSize), LoadPacket(table + i + kSize, kSize),
                     std::make_index_sequence<kSize>());
      StoreVector(table + i / 2, sums, kSize);
    }
  }
}

template <typename T, typename Steps>
class PanelLearner {
  using W = ScaleType<T>;

 public:
  PanelLearner(const LearnedJob<W>& learned, const Panel& panel, const Tables<W>& tables,
               LaneTables<W>& lanes)
      : learned_(learned), order_(learned.order), panel_(panel), tables_(tables), lanes_(lanes) {
    if constexpr (!std::is_same_v<T, double>) {
      VisitLearnedBranches(learned.job.element.branches,
                           [&](auto fixed) { learn_ = LearnHotSpan<T, Steps, decltype(fixed)>; });
    }
  }

  // The panel is one chunk, or a strip of one.
  void Down() const {
    const bool joined = order_.width > panel_.stride;
    const int64_t cols = joined ? order_.width : panel_.cols;
    const int64_t end = panel_.offset + (panel_.rows - 1) * panel_.stride + panel_.cols;
    Clear(cols);
    for (int64_t start = panel_.offset; start < end; start += order_.width) {
      Learn(start, 0, Min(cols, end - start), {tables_}, {0, kEachColumn, 0});
    }
    const Place place = PlaceOf(panel_.offset);
    Report(place.chunk * order_.width + place.lane, cols, 1);
  }

  void Along() const {
    const int64_t run = order_.length;
    const int64_t chunk = Min(run, order_.lines * order_.width);
    // Then consecutive chunks fill consecutive lanes, and many make one span.
    const bool even = (run & (run - 1)) == 0;
    const int shift =
        Clamp<int64_t>(even ? __builtin_ctzll(run) : kEachChunk, kEachColumn, kEachChunk);
    const int64_t first_partial = PlaceOf(panel_.offset).chunk;
    for (int64_t row = 0; row < panel_.rows; ++row) {
      const int64_t start = panel_.offset + row * panel_.stride;
      int64_t partial = first_partial + row * order_.partials.cols;
      int64_t col = 0;
      int64_t group = 0;
      // A batch is as many runs as the lane tables hold, or else the panel's part of one.
      const int64_t batch = Max<int64_t>(kLaneBatch / (order_.chunks * order_.width), 1);
      while (col < panel_.cols) {
        const int64_t runs = Min(batch, panel_.groups - group);
        const int64_t end = Min(col + runs * panel_.run, panel_.cols);
        const int64_t last = col + (runs - 1) * panel_.run;
        const int64_t chunks = (runs - 1) * order_.chunks + (end - last - 1) / chunk + 1;
        Clear(chunks * order_.width);
        if (even) {
          Learn(start, col, end, StepsOf(0, __builtin_ctzll(run)), {col, shift, 0});
        } else {
          for (int64_t i = 0, begin = col; i < runs; ++i, begin += panel_.run) {
            Learn(start, begin, Min(begin + panel_.run, end), StepsOf(group + i, kOneRun),
                  {begin, shift, i * order_.chunks * order_.width});
          }
        }
        Report(partial, chunks, order_.width);
        partial += chunks;
        group += runs;
        col = end;
      }
    }
  }

 private:
  // Few enough entries to stay in the first-level cache.
  static constexpr int64_t kLaneBatch = 512;

  struct Place {
    // Counted over the whole tensor, with the empty ones.
    int64_t chunk, lane;
  };

  // Of an element in its chunk's first line.
  Place PlaceOf(int64_t at) const {
    const int64_t within = at % order_.period;
    const int64_t region = at / order_.period * order_.regions + within / order_.length;
    const int64_t chunk_length = order_.lines * order_.width;
    return {region * order_.chunks + within % order_.length / chunk_length,
            within % order_.length % chunk_length};
  }

  FQ_INLINE Steps StepsOf([[maybe_unused]] int64_t group, [[maybe_unused]] int shift) const {
    if constexpr (std::is_same_v<Steps, ColumnSteps<W>>) {
      return {tables_};
    } else {
      return {tables_, group, shift};
    }
  }

  FQ_INLINE void Learn(int64_t start, int64_t begin, int64_t end, const Steps& steps,
                       const LaneMap& map) const {
    const Job<W>& job = learned_.job;
    const int64_t ahead = StreamAhead<T>(panel_) * int64_t{sizeof(T)};
    const Span whole = {start, begin, end, AddressOf(job.x, ahead), AddressOf(job.out, ahead), {}};
    WithDraws(job, whole, [&](const Span& span) { learn_(learned_, span, steps, map, lanes_); });
  }

  // With the entries that a last, partial packet reaches.
  void Clear(int64_t entries) const {
    const size_t bytes = (entries + kSumLanes) * sizeof(W);
    __builtin_memset(lanes_.scale, 0, bytes);
    if (learned_.partials.zero_point != nullptr) __builtin_memset(lanes_.zero_point, 0, bytes);
  }

  // Writes `count` partial sums, each from `width` entries.
  void Report(int64_t first, int64_t count, int64_t width) const {
    const auto report = [&](W* table, W* partials) {
      if (partials == nullptr) return;
      AddLanes(table, count * width, width);
      __builtin_memcpy(partials + first, table, count * sizeof(W));
    };
    report(lanes_.scale, learned_.partials.scale);
    report(lanes_.zero_point, learned_.partials.zero_point);
  }

  const LearnedJob<W>& learned_;
  const SumOrder& order_;
  const Panel& panel_;
  const Tables<W>& tables_;
  LaneTables<W>& lanes_;
  decltype(&LearnAnySpan<T, Steps>) learn_ = LearnAnySpan<T, Steps>;
};

template <typename T>
void LearnPanel(const LearnedJob<ScaleType<T>>& learned, const Panel& panel,
                const Tables<ScaleType<T>>& tables, LaneTables<ScaleType<T>>& lanes) {
  using W = ScaleType<T>;
  if (!panel.by_column) return PanelLearner<T, RunSteps<W>>(learned, panel, tables, lanes).Along();
  const PanelLearner<T, ColumnSteps<W>> learner(learned, panel, tables, lanes);
  learned.order.down ? learner.Down() : learner.Along();
}

}  // namespace fakequant::FAKEQUANT_BACKEND
