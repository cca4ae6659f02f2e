// The GPU's schedule, on shapes too large to emulate.

#include "funcs/gpu/schedule.h"

#include <gtest/gtest.h>

#include <random>

#include "funcs/plan/tiling.h"

namespace fakequant::host {
namespace {

TEST(GPUSchedule, DivisorIsExact) {
  std::mt19937_64 random(1);
  for (int i = 0; i < 20000; ++i) {
    const auto divisor = std::max<int64_t>(random() >> (1 + random() % 63), 1);
    const auto any = static_cast<int64_t>(random() >> 1);
    for (const int64_t n : {any, any / divisor * divisor, divisor - 1, INT64_MAX}) {
      ASSERT_EQ(Divisor<int64_t>(divisor).Quotient(n), n / divisor);
      const int small = std::max(static_cast<int>(divisor & INT32_MAX), 1);
      ASSERT_EQ(Divisor<int>(small).Quotient(n & INT32_MAX), (n & INT32_MAX) / small);
    }
  }
}

struct Launch {
  Partition partition;
  int64_t blocks;
};

std::vector<Launch> Launches(const Shape& shape, const char* scheme, int bytes, Pass pass,
                             int64_t most_blocks = kMostBlocks) {
  std::vector<Launch> launches;
  const Schedule schedule(TileScheme(shape, Scheme::Parse(scheme)), bytes, true, pass);
  schedule.ForEachLaunch(
      pass != Pass::kReduce,
      [&](const Partition& partition, int64_t blocks) {
        launches.push_back({partition, blocks});
      },
      most_blocks);
  return launches;
}

TEST(GPUSchedule, CommonGroupsStayInRegisters) {
  for (const int bytes : {2, 4}) {
    for (const char* scheme : {"mxfp4", "nvfp4", "int4:block=128", "int8:axis=0"}) {
      const Partition partition =
          Launches({8192, 8192}, scheme, bytes, Pass::kFused).at(0).partition;
      EXPECT_TRUE(partition.route == Route::kRuns && partition.whole_groups &&
                  partition.rounds == 1)
          << scheme;
      EXPECT_GE(partition.threads, kThreads) << scheme;
    }
  }
}

// Panels that follow on from each other, with a slot for each element, cover the tensor once.
void ExpectCovered(const Cut& cut) {
  int64_t end = 0;
  for (int64_t i = 0; i < cut.pieces.value(); ++i) {
    const Piece piece = PieceOf(cut, i);
    ASSERT_TRUE(piece.start == end && piece.length > 0 && piece.first_tile == end / cut.tile);
    end += piece.length;
  }
  EXPECT_EQ(end, cut.length);
}

TEST(GPUSchedule, CoversTensorsBeyond32Bits) {
  const int64_t large = int64_t{1} << 31;
  const std::vector<std::pair<Shape, const char*>> cases = {{{large + 32}, "mxfp4"},
                                                            {{2 * large + 3}, "int8"},
                                                            {{large, 3}, "int8:axis=1"},
                                                            {{70000, 70000}, "int8:axis=1"},
                                                            {{2, large + 1}, "int8:axis=0"}};
  for (const auto& [shape, scheme] : cases) {
    for (const Pass pass : {Pass::kReduce, Pass::kFused}) {
      const std::vector<Launch> launches = Launches(shape, scheme, 2, pass, /*most_blocks=*/1000);
      const Partition& first = launches.at(0).partition;
      ExpectCovered(first.down);
      ExpectCovered(first.across);
      std::vector<int> visits(first.down.pieces.value() * first.across.pieces.value());
      for (const auto& [partition, blocks] : launches) {
        ASSERT_TRUE(blocks <= 1000 && partition.threads <= kMostThreads &&
                    partition.groups <= kMostGroups);
        for (int64_t b = 0; b < blocks; ++b)
          ++visits.at(partition.first_panel + b * partition.direction);
      }
      EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), visits.size()) << scheme;
    }
  }
}

}  // namespace
}  // namespace fakequant::host
