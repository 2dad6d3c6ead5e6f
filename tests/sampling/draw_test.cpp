#include "sampling/row/draw.h"

#include <gtest/gtest.h>

#include <bit>
#include <utility>

#include "samedraw/isa.h"
#include "samedraw/stateless.h"
#include "sampling/row/philox.h"
#include "tests/sampling/rows.h"

namespace samedraw {
namespace {

// The algorithm as it is published, for a key of four words.
std::uint32_t murmur3(const std::array<std::uint32_t, 4>& words, std::uint32_t h) {
  for (const std::uint32_t word : words) {
    h = std::rotl(h ^ std::rotl(word * 0xcc9e2d51U, 15) * 0x1b873593U, 13) * 5 + 0xe6546b64U;
  }
  h ^= sizeof words;
  h = (h ^ h >> 16) * 0x85ebca6bU;
  h = (h ^ h >> 13) * 0xc2b2ae35U;
  return h ^ h >> 16;
}

TEST(Noise, HasItsCheckValue) { EXPECT_EQ(Noise(7, 3).hash(2), 0x03f72b5bU); }

TEST(Noise, IsMurmurHash3OfSeedPositionAndId) {
  Random random(1);
  for (int i = 0; i < 10000; ++i) {
    const std::uint32_t low = random.bits();
    const std::uint32_t high = random.bits();
    const std::uint32_t position = random.bits();
    const std::uint32_t id = random.below(1 << 22);
    ASSERT_EQ(Noise(std::uint64_t{high} << 32 | low, position, i % 2).hash(id),
              murmur3({low, high, position, id}, i % 2));
  }
}

TEST(SglangNoise, IsTheComplementOfTheHash) {
  for (int id = 0; id < 300000; ++id) ASSERT_EQ(SglangNoise(7, 3).hash(id), ~Noise(7, 3).hash(id));
}

TEST(PhiloxNoise, EveryVariateIsVllmsAndWithinTheBoundsOfItsHash) {
  for (std::uint32_t top = 0; top < 1U << 24; ++top) {
    const std::uint32_t hash = PhiloxNoise::hash_of_word(top << 8);
    const double u = PhiloxNoise::variate(hash);
    if (u != static_cast<float>((top + 1.0) / (0x1p24 + 1)) || 1 - u < uniform(hash) * (1 - 1e-6))
      FAIL() << top;
  }
  EXPECT_GT(gumbel<PhiloxNoise>(UINT32_MAX), value_of(Draw::initial_best()));
}

TEST(Gumbel, IsWithin1e12OfLibmAtBothEndsAndBetween) {
  Random random(2);
  for (std::uint32_t i = 0; i < 30000; ++i) {
    for (const std::uint32_t hash : {i, ~i, random.bits()}) {
      ASSERT_NEAR(gumbel(hash), -std::log(-std::log1p(-(hash + 0.5) / 0x1p32)), 1e-12) << hash;
    }
  }
}

TEST(Draw, TheTopTokenBeatsTheOpeningBidEvenWithTheWorstHash) {
  for (const float top : {0.0F, -kLargestFloat, kInfinity}) {
    const Draw draw{Scale::of(top, 1), Noise(0, 0)};
    EXPECT_EQ(id_of(draw.better_of(Draw::initial_best(), top, 9, UINT32_MAX)), 9);
  }
}

// Scores fall as the hash rises, so the hash at the limit is the best one that is skipped.
TEST(Draw, TheHashLimitSkipsOnlyLosersAndMostOfThem) {
  Random random(3);
  for (int i = 0; i < 200000; ++i) {
    const float temperature = std::ldexp(1 + random.unit(), random.below(130) - 16);
    const float top = saturate(temperature * 100 * (random.unit() - 0.5));
    const Draw draw{Scale::of(top, temperature), Noise(0, 0)};
    const float x = saturate(top - 30 * random.unit() * temperature);
    const Key best = draw.score(top, 1, random.bits() >> random.below(32));
    const std::uint64_t limit = draw.hash_limit(x, best);
    if (limit > UINT32_MAX) continue;
    ASSERT_LT(draw.score(x, 0, limit), best) << x << " below " << top << " at " << temperature;
    if (limit >= 16) {
      ASSERT_GT(draw.score(x, 0, limit / 2), best);
    }
  }
}

// The positions at which seed 7 gives token 200 each extreme hash, found by inverting the hash.
constexpr int kToken = 200;
constexpr std::uint32_t kZeroAt = 3621025438;
constexpr std::uint32_t kAllOnesAt = 1598031254;

void expect_drawn(const std::vector<float>& row, SamplingParams params, std::uint32_t position,
                  int token) {
  params.seed = 7;
  const std::array all = {&std::as_const(params)};
  const std::string_view before = active_isa();
  for (const std::string_view isa : supported_isas()) {
    set_isa(isa);
    const Output out = sample({.vocab_size = static_cast<int>(row.size())},
                              {row.data(), DType::float32, 1}, all, {.positions = {position}});
    EXPECT_EQ(out.tolists().sampled_token_ids[0], TokenIds{token}) << isa;
  }
  set_isa(before);
}

TEST(Draw, HashZeroLiftsATokenByItsFiniteNoiseButNotIntoTheKeptSet) {
  ASSERT_EQ(Noise(7, kZeroAt).hash(kToken), 0U);
  std::vector<float> row(333, -kInfinity);
  row[5] = 0;
  const auto tie = static_cast<float>(gumbel(Noise(7, kZeroAt).hash(5)) - 33 * std::log(2));
  row[kToken] = tie + 0.001F;
  expect_drawn(row, {}, kZeroAt, kToken);
  expect_drawn(row, {.top_k = 2}, kZeroAt, kToken);
  expect_drawn(row, {.top_p = 0.5}, kZeroAt, 5);
  expect_drawn(row, {.min_p = 0.001}, kZeroAt, 5);
  row[kToken] = tie - 0.001F;
  expect_drawn(row, {}, kZeroAt, 5);
}

TEST(Draw, TheLargestHashStillWinsWhenItsTokenIsAlone) {
  ASSERT_EQ(Noise(7, kAllOnesAt).hash(kToken), UINT32_MAX);
  std::vector<float> row(333, 0);
  row[kToken] = 100;
  expect_drawn(row, {}, kAllOnesAt, kToken);
  expect_drawn(row, {.temperature = 20, .top_k = 1}, kAllOnesAt, kToken);
  expect_drawn(row, {.temperature = 20, .min_p = 0.5}, kAllOnesAt, kToken);
}

TEST(Noise, AHashGivesBackItsId) {
  for (std::uint32_t seed = 0; seed < 1000; ++seed) {
    const Noise noise(seed, 3 * seed);
    const std::uint32_t id = seed * 4001;
    EXPECT_EQ(noise.id_of_unmixed(Noise::unmixed_hash(noise.hash(static_cast<int>(id)))), id);
  }
}

}  // namespace
}  // namespace samedraw
