// Each vector pass against its scalar twin, on each instruction set that the processor has.
#include "tests/sampling/cpu/passes.h"

#include <gtest/gtest.h>

#include <numeric>
#include <optional>

#include "samedraw/isa.h"
#include "tests/sampling/rows.h"
#include "tests/sampling/scalar_team.h"

namespace samedraw {
namespace {

constexpr std::array kSizes = {1, 2, 15, 17, 127, 128, 129, 256, 383, 1001, 8321};
// Long enough for several threads to share each pass.
constexpr int kSharedSize = 250001;

const Passes& passes_of(std::string_view isa) {
#if defined(__x86_64__)
  if (isa == "avx2") return avx2::kPasses;
  if (isa == "avx512") return avx512::kPasses;
#elif defined(__aarch64__)
  if (isa == "neon") return neon::kPasses;
#endif
  EXPECT_EQ(isa, "portable");
  return portable::kPasses;
}

class Pass : public testing::TestWithParam<std::string_view> {
 protected:
  Pass() {
    worker.raw_tile_max = maxima_.data();
    worker.levels = levels_.data();
    worker.noise = noise_.view();
    worker.idle_threads = 3;
    worker.share = [](const void* /*pool*/, int n, void (*work)(void*, int), void* task) {
      while (n-- > 0) work(task, n);
    };
  }

  // Calls check(row) for rows of every shape, dtype and awkward size, plain and then edited.
  static void for_each_row(const std::function<void(const TestRow&)>& check) {
    int seed = 0;
    const auto visit = [&](Shape shape, DType dtype, int size) {
      TestRow row(shape, dtype, size, ++seed);
      for (int edited = 0; edited < 2 && !HasFailure(); ++edited) {
        if (edited != 0) row.edit();
        if (edited != 0 && seed % 3 != 0) row.repeat(seed % 3 == 1 ? 1.5F : 0.75F);
        SCOPED_TRACE(row.name());
        check(row);
      }
    };
    for (const Shape shape : kShapes) {
      for (const DType dtype : kDTypes) {
        for (const int size : kSizes) visit(shape, dtype, size);
      }
    }
    visit(Shape::peaked, DType::bfloat16, kSharedSize);
  }

  // Bands that hold everything, end inside a run of ties or at its edge, or hold no token.
  void for_each_band(const std::function<void(const Row&, const Band&)>& check) {
    for_each_row([&](const TestRow& test) {
      const Row& row = test.row();
      const auto some_key = [&] {
        return std::max(row.key(random.below(row.size)), Band::everything().lo);
      };
      const Key a = some_key();
      const Key b = some_key();
      for (const Band& band : {Band::everything(), Band::everything().at_least(value_of(a)),
                               Band{std::min(a, b), std::max(a, b)}, Band{a, a},
                               Band{last_key(777), first_key(777)}}) {
        SCOPED_TRACE(concat("band ", band.lo, " to ", band.hi));
        check(row, band);
      }
    });
  }

  template <class Term>
  void expect_same_sums(const Row& row, const Band& band, const Term& term) {
    if (band.empty()) return;
    EXPECT_EQ(passes.SumPass<Term>::sum_terms(worker, row, band, term),
              twin.sum_terms(row, band, term));
  }

  float some_temperature() {
    constexpr std::array kTemperatures = {1e-5F, 0.3F, 1.0F, 1.0F, 20.0F, 1e38F};
    return kTemperatures[random.below(kTemperatures.size())];
  }

  const Passes& passes = passes_of(GetParam());
  Worker worker{};
  ScalarTeam twin;
  Random random{1};

 private:
  std::vector<float> maxima_ = std::vector<float>(tiles_for(kSharedSize) + kTileGroup);
  std::vector<WeightedLevel> levels_ = std::vector<WeightedLevel>(kCpuListSize);
  NoiseTables noise_{kSharedSize};
};

std::vector<float> maxima(const float* tile_max, const Row& row) {
  return {tile_max, tile_max + row.tiles()};
}

TEST_P(Pass, FindsEachTilesMaximumAndCountsNans) {
  for_each_row([&](const TestRow& test) {
    const Row& row = test.row();
    if (row.touched != nullptr) return;
    int nans = 0;
    for (int id = 0; id < row.size; ++id) nans += static_cast<int>(std::isnan(row.stored(id)));
    const Summary summary = passes.summarize(worker, {row.data, row.dtype, row.size});
    EXPECT_EQ(maxima(summary.tile_max, row), maxima(row.tile_max, row));
    EXPECT_EQ(summary.num_nans, nans);
  });
}

TEST_P(Pass, ReadsEverySixteenBitPatternAsTheMaximumOrAsNan) {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    const std::uint16_t minus_infinity = dtype == DType::bfloat16 ? 0xff80 : 0xfc00;
    std::vector<std::uint16_t> values(kTileSize, minus_infinity);
    const Row row{values.data(), dtype, kTileSize};
    for (int bits = 0; bits < 1 << 16; ++bits) {
      const int id = bits % kTileSize;
      values[id] = bits;
      const Summary summary = passes.summarize(worker, row);
      ASSERT_EQ(summary.tile_max[0], row.at(id)) << bits;
      ASSERT_EQ(summary.num_nans, std::isnan(row.stored(id)) ? 1 : 0) << bits;
      values[id] = minus_infinity;
    }
  }
}

TEST_P(Pass, TheFirstReadAlsoFindsTheMaximaUnderAMaskAndAPromptsPenalty) {
  for_each_row([&](const TestRow& test) {
    const Row& edited = test.row();
    if (edited.repeated == nullptr) return;
    const Row raw{edited.data, edited.dtype, edited.size};
    const Summary summary = passes.summarize(worker, raw);
    for (int kind = 1; kind < 4; ++kind) {
      Row row = raw;
      row.allowed = kind % 2 == 1 ? edited.allowed : nullptr;
      row.repeated = kind >= 2 ? edited.repeated : nullptr;
      row.repetition = edited.repetition > 1 ? edited.repetition : 1e37F;
      std::vector<float> expected(row.tiles(), -kInfinity);
      for (int id = 0; id < row.size; ++id)
        expected[id / kTileSize] = std::max(expected[id / kTileSize], row.at(id));
      std::vector<float> raw_max(row.tiles());
      std::vector<float> masked_max(row.tiles());
      EXPECT_EQ(passes.summarize_masked(row, raw_max.data(), masked_max.data()), summary.num_nans);
      EXPECT_EQ(raw_max, maxima(summary.tile_max, row));
      EXPECT_EQ(masked_max, expected) << "kind " << kind;
    }
  });
}

TEST_P(Pass, RefreshesTheStaleTilesOnly) {
  for_each_row([&](const TestRow& test) {
    const Row& row = test.row();
    std::vector<std::uint32_t> stale(row.tiles() + kTileGroup);
    std::vector<float> found(row.tiles(), 999);
    std::vector<float> expected = found;
    for (int tile = 0; tile < row.tiles(); ++tile) {
      stale[tile] = random.below(4);
      if (stale[tile] != 0) expected[tile] = row.tile_max[tile];
    }
    passes.refresh(worker, row, stale.data(), found.data());
    EXPECT_EQ(found, expected);
  });
}

TEST_P(Pass, SumsEachTermExactly) {
  for_each_band([&](const Row& row, const Band& band) {
    expect_same_sums(row, band, CountTerm{});
    const Extent extent = twin.extent(row, band);
    if (!std::isfinite(extent.highest)) return;
    const Scale scale = Scale::of(extent.highest, some_temperature());
    const Band finite = band.within(band.lo, first_key(scale.top));
    expect_same_sums(row, finite.at_least(scale.floor), MassTerm{scale});
    expect_same_sums(row, finite.at_least(scale.floor), DepthTerm{scale});
    // The largest unit that keeps these terms in their ranges.
    const float per_gap = saturate(0x1.fp26 / std::max(-scale.gap(extent.lowest), 1e-30F));
    expect_same_sums(row, finite, GapTerm{scale, -per_gap});
    expect_same_sums(row, finite, DeviationTerm{scale, per_gap * -0x1p-7F, 1000});
  });
}

TEST_P(Pass, ARoughMassIsWithinItsStatedError) {
  for_each_band([&](const Row& row, const Band& band) {
    const float top = twin.extent(row, band).highest;
    if (!std::isfinite(top)) return;
    const Scale scale = Scale::of(top, some_temperature());
    const Band finite = band.within(last_key(scale.floor), first_key(top));
    const double exact =
        static_cast<double>(twin.sum_terms(row, finite, MassTerm{scale})[0]) / kTopMass;
    const double rough = passes.rough_mass(worker, row, finite, scale).sum;
    EXPECT_GE(rough, exact * (1 - RoughMass::kRounding));
    EXPECT_LE(rough, exact * RoughMass::kExcess * (1 + RoughMass::kRounding));
  });
}

TEST_P(Pass, FindsTheExtentOfABand) {
  for_each_band([&](const Row& row, const Band& band) {
    const Extent found = passes.extent(worker, row, band);
    const Extent expected = twin.extent(row, band);
    EXPECT_EQ(bits_as<std::uint64_t>(found), bits_as<std::uint64_t>(expected));
  });
}

TEST_P(Pass, CollectsABandAndStaysWithinItsRoom) {
  for_each_band([&](const Row& row, const Band& band) {
    const std::vector<Key> expected = keys_in(row, band);
    const auto count = static_cast<int>(expected.size());
    std::vector<Key> keys(count);
    EXPECT_EQ(passes.collect(worker, row, band, keys.data(), count), count);
    std::sort(keys.begin(), keys.end(), [](Key a, Key b) { return id_of(a) < id_of(b); });
    EXPECT_EQ(keys, expected);
    if (count == 0) return;
    const int room = random.below(count);
    keys.assign(count, 0);
    EXPECT_GT(passes.collect(worker, row, band, keys.data(), room), room);
    EXPECT_EQ(std::count(keys.begin() + room, keys.end(), 0), count - room);
  });
}

TEST_P(Pass, CollectsBFloat16BetweenEdgesThatItCannotHold) {
  std::vector<std::uint16_t> values(1 << 16);
  std::iota(values.begin(), values.end(), 0);
  const std::vector<float> tile_max(tiles_for(1 << 16), kInfinity);
  const Row row{values.data(), DType::bfloat16, 1 << 16, tile_max.data()};
  constexpr std::array kEdges = {-kLargestFloat, -1.001F, -1.0F,  -0x1p-149F,    0.0F,
                                 0x1p-149F,      1.0F,    1.001F, kLargestFloat, kInfinity};
  for (const float least : kEdges) {
    for (const float most : kEdges) {
      const Band band{last_key(least), first_key(most)};
      if (band.empty()) continue;
      std::vector<Key> keys(row.size);
      keys.resize(passes.collect(worker, row, band, keys.data(), row.size));
      std::sort(keys.begin(), keys.end(), [](Key a, Key b) { return id_of(a) < id_of(b); });
      EXPECT_TRUE(keys == keys_in(row, band)) << least << " to " << most;
    }
  }
}

// The keys that `list_first` writes, in order, or none if it gives up.
std::optional<std::vector<Key>> list_first(const Passes& passes, const Row& row, const Band& band,
                                           int k) {
  std::vector<Key> keys(kCpuListSize);
  const int count = passes.list_first(row, band, k, keys.data());
  if (count < 0) return {};
  keys.resize(count);
  std::sort(keys.begin(), keys.end(), std::greater<>());
  return keys;
}

TEST_P(Pass, AListOfTheFirstKStartsAsTheBandDoes) {
  for_each_band([&](const Row& row, const Band& band) {
    std::vector<Key> all = keys_in(row, band);
    std::sort(all.begin(), all.end(), std::greater<>());
    for (const int k : {1, 2, 30, 900}) {
      const auto keys = list_first(passes, row, band, k);
      if (!keys) continue;
      EXPECT_GE(keys->size(), std::min<std::size_t>(k, all.size())) << k;
      ASSERT_LE(keys->size(), all.size()) << k;
      EXPECT_TRUE(std::equal(keys->begin(), keys->end(), all.begin())) << k;
    }
  });
}

TEST_P(Pass, AListOfTheFirstKIsShortThoughTokensTieOrLieTogether) {
  for (const Shape shape : {Shape::peaked, Shape::tied, Shape::constant, Shape::rising}) {
    const TestRow test(shape, DType::bfloat16, kSharedSize, 1);
    const std::vector<Key> all = test.sorted();
    for (const int k : {1, 50, 900}) {
      const auto keys =
          list_first(passes, test.row(), Band::everything(), k).value_or(std::vector<Key>{});
      EXPECT_GE(std::ssize(keys), k) << test.name();
      EXPECT_LE(std::ssize(keys), 4 * k + 2 * kTileSize) << test.name();
      EXPECT_TRUE(std::equal(keys.begin(), keys.end(), all.begin())) << test.name();
    }
  }
}

TEST_P(Pass, ThePrunedDrawEqualsAScanOfEveryToken) {
  for_each_band([&](const Row& row, const Band& band) {
    const float top = twin.extent(row, band).highest;
    if (top == -kInfinity) return;
    const Band kept = band.within(top == kInfinity ? last_key(top) : band.lo, first_key(top));
    for (int i = 0; i < (row.size < 2000 ? 8 : 1); ++i) {
      const Draw draw{Scale::of(top, some_temperature()), Noise(random.bits(), i)};
      EXPECT_EQ(passes.draw(worker, row, kept, draw, Draw::initial_best()),
                twin.draw(row, kept, draw, 0));
    }
  });
}

// Each token of the tail is so unlikely that it can win only with one of the hashes that the draw
// undoes, or little more.
TEST_P(Pass, TheDrawFindsAWinnerInALongTail) {
  constexpr int kSize = kSharedSize / 2;
  int tail_wins = 0;
  for (int seed = 0; seed < 120; ++seed) {
    worker.first_id = seed % 2 * (kSize - seed);
    const float tail = -11 - static_cast<float>(seed % 3);
    std::vector<float> values(kSize, tail);
    std::vector<float> tile_max(tiles_for(kSize) + kTileGroup, tail);
    values[seed] = tile_max[0] = 0;
    const Draw draw{Scale::of(0, 1), Noise(seed, 1)};
    Key expected = Draw::initial_best();
    for (int id = 0; id < kSize; ++id)
      expected = draw.better_of(expected, values[id], id, draw.noise.hash(worker.first_id + id));
    const Row row{values.data(), DType::float32, kSize, tile_max.data()};
    EXPECT_EQ(passes.draw(worker, row, Band::everything(), draw, Draw::initial_best()), expected)
        << "seed " << seed;
    tail_wins += static_cast<int>(id_of(expected) != seed);
  }
  EXPECT_GT(tail_wins, 30);
}

TEST_P(Pass, SelectsFromAListAsAFullSortDoes) {
  for_each_row([&](const TestRow& test) {
    std::vector<Key> keys =
        keys_in(test.row(), Band::everything().within(0, first_key(kLargestFloat)));
    if (keys.empty()) return;
    const int n = std::min(static_cast<int>(keys.size()), kCpuListSize);
    const Key top = *std::max_element(keys.begin(), keys.end());
    for (int kind = 0; kind < 6; ++kind) {
      const Band band{std::min(keys.front(), keys.back()), top};
      Ranking ranking{band, Scale::of(value_of(top), some_temperature()), kind >= 2, kind >= 4,
                      -0.1F};
      ranking.flip = kind % 2 == 0 ? 0 : ~Level{0};
      const Mass total = twin.select(keys.data(), n, ranking, 1).total;
      for (const Mass need : {Mass{1}, total / 3 + 1, std::max<Mass>(total, 1), total + 1}) {
        const Cut found = passes.select(worker, keys.data(), n, ranking, need);
        EXPECT_EQ(found.total, total);
        if (total < need) continue;
        EXPECT_EQ(found.level, twin.select(keys.data(), n, ranking, need).level) << "kind " << kind;
      }
    }
  });
}

TEST(SortKeys, SortsKeysThatComeInAnyOrder) {
  for (const Shape shape : kShapes) {
    for (const int size : {0, 64, 65, 1000, 4096, 4097}) {
      const TestRow test(shape, kDTypes[size % 3], size, size);
      std::vector<Key> keys = keys_in(test.row(), Band::everything());
      if (size % 2 == 1) std::reverse(keys.begin(), keys.end());
      sort_keys(keys.data(), static_cast<int>(keys.size()));
      EXPECT_EQ(keys, test.sorted()) << test.name();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Isa, Pass, testing::ValuesIn(supported_isas()),
                         [](const auto& isa) { return std::string(isa.param); });

}  // namespace
}  // namespace samedraw
