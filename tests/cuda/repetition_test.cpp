#include "sampling/cuda/first_read/repetition.h"

#include <gtest/gtest.h>

#include <random>

namespace samedraw::cuda {
namespace {

TEST(Repetition, ASegmentGetsTheQuotientsOfADivision) {
  std::mt19937 random;
  for (const float penalty : {1.05F, 1.1F, 0x1.fffffep0F, 0.3F, 3.0F, 1e-7F, 3e30F}) {
    for (int round = 0; round < 4096; ++round) {
      Segment x;
      for (float& value : x) value = clean(bits_as<float>(static_cast<std::uint32_t>(random())));
      x[round % kSegment] = std::array{0.0F, kInfinity, -kInfinity}[round % 3];
      const auto repeated = static_cast<std::uint32_t>(random()) & kWholeSegment;
      Segment expected = x;
      for_each_bit(repeated,
                   [&](int i) { expected[i] = x[i] > 0 ? x[i] / penalty : x[i] * penalty; });
      penalise_segment(x, repeated, penalty);
      ASSERT_EQ(expected, x) << penalty;
    }
  }
}

}  // namespace
}  // namespace samedraw::cuda
