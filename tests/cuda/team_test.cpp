// Each of a block's collective calls against a short serial twin.
#include "sampling/cuda/teams/team.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

#include "fixture.h"
#include "sampling/cuda/first_read/summary.h"

namespace samedraw::cuda {
namespace {

template <class Body>
void on_block(Body body) {
  auto kernel = [&] {
    Block::start();
    body();
  };
  cudaFuncSetAttribute(harness::call<decltype(kernel)>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       sizeof(TeamMemory));
  ASSERT_EQ(cudaSuccess, harness::run({1, kThreads, sizeof(TeamMemory)}, kernel))
      << harness::fault();
}

// What `body` returns, which must be the same in every thread.
template <class Body>
auto agreed(Body body) {
  std::vector<decltype(body())> results(kThreads);
  on_block([&] { results[threadIdx.x] = body(); });
  EXPECT_THAT(results, testing::Each(results[0]));
  return results[0];
}

class Team : public harness::OrderedTest {
 protected:
  float logit(int distinct) {
    return static_cast<float>(random() % distinct) * (-12.0F / static_cast<float>(distinct)) + 3;
  }

  std::vector<Key> keys(int count, int distinct) {
    std::vector<Key> made(count);
    for (int i = 0; i < count; ++i) made[i] = make_key(logit(distinct), 3 * i);
    std::shuffle(made.begin(), made.end(), random);
    return made;
  }

  std::mt19937_64 random{7};
};
INSTANTIATE_TEST_SUITE_P(Cuda, Team, harness::all_orders(), harness::order_name);

TEST_P(Team, LoopsAgreeWithSerialOnes) {
  using Serial = SerialTeam<>;
  for (const int n : {0, 1, 255, 257, 1000}) {
    std::vector<std::uint64_t> words(n);
    std::generate(words.begin(), words.end(), std::ref(random));
    const auto word = [&](int i) { return words[i]; };
    const auto negative = [&](int i) { return -1 - static_cast<int>(words[i] >> 34); };
    const auto real = [&](int i) { return static_cast<float>(negative(i)); };
    const auto some = [&](int i) { return words[i] % 3 == 0 ? words[i] : 0; };
    std::vector<Key> got(n);
    std::vector<Key> want(n);
    const auto loops = [&]<class T>(Key* kept) {
      return std::tuple{T::sum(n, word),
                        T::sum_of_few(n, word),
                        T::max(n, Key{5}, word),
                        T::max_of_few(n, Key{5}, word),
                        T::max_of_few(n, INT32_MIN, negative),
                        T::max(n, INT32_MIN, negative),
                        T::max(n, -kInfinity, real),
                        T::compact(n, kept, some),
                        T::compact(n, kept, some)};
    };
    EXPECT_EQ(loops.operator()<Serial>(want.data()),
              agreed([&] { return loops.operator()<Block>(got.data()); }));
    std::sort(got.begin(), got.end());
    std::sort(want.begin(), want.end());
    EXPECT_EQ(want, got);
  }
}

TEST_P(Team, SortOrdersAnyLength) {
  for (const int n :
       {0, 1, 2, 3, 64, 65, kMostCounted, kMostCounted + 1, 513, kListKeys, kListKeys + 1, 9001}) {
    std::vector<Key> got = keys(n, 50);
    std::vector<Key> want = got;
    std::sort(want.begin(), want.end(), std::greater());
    on_block([&] { sort_keys(got.data(), n); });
    EXPECT_EQ(want, got) << n;
  }
}

Cut select_by_sorting(std::vector<Key> keys, const Ranking& ranking, Mass need) {
  std::sort(keys.begin(), keys.end(),
            [&](Key a, Key b) { return ranking.level(a) > ranking.level(b); });
  Cut cut{};
  for (const Key key : keys) {
    if (cut.total < need) cut.level = ranking.level(key);
    cut.total += ranking.weight(key);
  }
  return cut;
}

TEST_P(Team, SelectFindsTheCutThatSortingDoes) {
  for (const int n : {0, 1, 64, 65, 129, kFewKeys, kFewKeys + 1, 1000, kListKeys}) {
    for (int trial = 0; trial < 24; ++trial) {
      const std::vector<Key> list = keys(n, std::array{1, 3, 100000}[trial % 3]);
      const Band band = Band::everything().at_least(trial % 5 == 4 ? logit(4) : -100);
      const Ranking ranking{
          band, Scale::of(3, trial % 7 == 0 ? 0.1F : 2), (trial & 1) != 0, (trial & 2) != 0,
          -1,   (trial & 4) != 0 ? ~Level{0} : 0};
      const Mass total = select_by_sorting(list, ranking, 1).total;
      for (const Mass need :
           {Mass{1}, 1 + random() % (total + 1), std::max<Mass>(total, 1), total + 1}) {
        const Cut want = select_by_sorting(list, ranking, need);
        const auto [level, weight] = agreed([&] {
          const Cut cut = select_in_list(list.data(), n, ranking, need);
          return std::pair{cut.level, cut.total};
        });
        ASSERT_EQ(want.total, weight) << n << " keys, trial " << trial;
        ASSERT_TRUE(total < need || want.level == level) << n << " keys, trial " << trial;
      }
    }
  }
}

// A row with ties, NaNs, infinities, both zeros and denormals, that starts `skew` values past an
// aligned address and ends where its allocation does.
class TestRow {
 public:
  TestRow(DType dtype, int size, int skew, std::mt19937_64& random)
      : bytes_(static_cast<std::size_t>(skew + size) * size_of(dtype)),
        tile_max_(tiles_for(size)),
        allowed_(tile_max_.size() * kTileWords),
        touched_(allowed_.size()),
        repeated_(allowed_.size()),
        edited_(size),
        row{&bytes_[static_cast<std::size_t>(skew) * size_of(dtype)], dtype, size,
            tile_max_.data()} {
    const bool half = dtype == DType::float16;
    const std::array<std::uint32_t, 6> special = {
        0, 0x8000, 1, 0x7fff, half ? 0xfc00U : 0xff80U, half ? 0x7c01U : 0xff81U};
    for (int id = 0; id < size; ++id) {
      const std::uint32_t high =
          random() % 8 == 0 ? special[random() % 6] : 0x3f00 + (random() & 0x81f0);
      const std::uint32_t bits = dtype == DType::float32 ? high << 16 : high;
      std::memcpy(&bytes_[static_cast<std::size_t>(skew + id) * size_of(dtype)], &bits,
                  size_of(dtype));
      if (id % 64 < 32 && random() % 2 == 0) touched_[id >> 5] |= bit_of(id);
      if (id % 96 < 64 && random() % 3 == 0) repeated_[id >> 5] |= bit_of(id);
      edited_[id] = static_cast<float>(random() % 7) - 4;
    }
    for (std::uint32_t& word : allowed_)
      word = random() % 2 == 0 ? ~0U : static_cast<std::uint32_t>(random());
    find_maxima();
  }

  void edit(float repetition = 1) {
    if (repetition != 1) {
      row.repeated = repeated_.data();
      row.repetition = repetition;
    }
    row.allowed = allowed_.data();
    row.touched = touched_.data();
    row.edited = edited_.data();
    find_maxima();
  }

  [[nodiscard]] const std::vector<float>& maxima() const { return tile_max_; }

 private:
  void find_maxima() {
    std::fill(tile_max_.begin(), tile_max_.end(), -kInfinity);
    for (int id = 0; id < row.size; ++id) {
      tile_max_[id / kTileSize] = std::max(tile_max_[id / kTileSize], row.at(id));
    }
  }

  std::vector<char> bytes_;
  std::vector<float> tile_max_;
  std::vector<std::uint32_t> allowed_, touched_, repeated_;
  std::vector<float> edited_;

 public:
  Row row;
};

template <class Check>
void for_each_layout(std::mt19937_64& random, Check check) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    for (int skew = 0; skew < 8; ++skew) {
      const int size =
          std::array{9001, 1, 7, 128, 129, 1031, 2048, 300}[(skew + static_cast<int>(dtype)) % 8];
      SCOPED_TRACE(testing::Message() << "dtype " << static_cast<int>(dtype) << ", skew " << skew);
      TestRow row(dtype, size, skew, random);
      check(row);
    }
  }
}

// What the summary launch would write for a row.
class TestSummary {
 public:
  TestSummary(const Row& row, const Noise& noise, const std::uint32_t* grammar = nullptr,
              const std::uint32_t* allowed = nullptr)
      : memory_(RowSummary::bytes(row.size) / sizeof(uint4) + 1),
        arrays(reinterpret_cast<std::byte*>(memory_.data()), row.size) {
    const auto summarize = [&]<DType kType>() {
      on_block([&] {
        for (int index = warp_index(); index < strips_for(row.size); index += kWarps) {
          Strip<kType, false, kStripSegments> strip(row.data, row.size, index);
          strip.write_noise(noise, arrays);
          const SummarizedEdits edits{grammar, allowed, nullptr, 1};
          strip.fetch_bitmaps(edits);
          strip.write_rest(strip.write_maxima(arrays), edits, Plan{}, arrays);
        }
      });
    };
    if (row.dtype == DType::float32) summarize.operator()<DType::float32>();
    if (row.dtype == DType::bfloat16) summarize.operator()<DType::bfloat16>();
    if (row.dtype == DType::float16) summarize.operator()<DType::float16>();
  }

 private:
  std::vector<uint4> memory_;

 public:
  RowSummary arrays;
};

TEST_P(Team, SummariesBoundEachTilesNoiseClosely) {
  const TestRow test(DType::bfloat16, 40000, 0, random);
  const Noise noise(random(), 3);
  const TestSummary summary(test.row, noise);
  for (int tile = 0; tile < test.row.size / kTileSize; ++tile) {
    const double most = SerialTeam<>::max(
        kTileSize, -kInfinity, [&](int i) { return gumbel(noise.hash(tile * kTileSize + i)); });
    EXPECT_GT(summary.arrays.tile_noise()[tile], most);
    EXPECT_LT(summary.arrays.tile_noise()[tile], most + 0.8);
  }
}

TEST_P(Team, SummariesApplyBothMasks) {
  for_each_layout(random, [&](TestRow& test) {
    Row row = test.row;
    std::array<std::vector<std::uint32_t>, 3> bitmaps;
    for (int w = 0; w < words_for(row.size); ++w) {
      bitmaps[0].push_back(w / 4 % 3 == 2 ? 0 : random());
      bitmaps[1].push_back(random());
      bitmaps[2].push_back(bitmaps[0][w] & bitmaps[1][w]);
    }
    const TestSummary summary(row, Noise(0, 0), bitmaps[0].data(), bitmaps[1].data());
    row.allowed = bitmaps[2].data();
    std::vector<float> want(row.tiles(), -kInfinity);
    for (int id = 0; id < row.size; ++id)
      want[id / kTileSize] = std::max(want[id / kTileSize], row.at(id));
    EXPECT_THAT(want, testing::ElementsAreArray(summary.arrays.masked_tile_max(), row.tiles()));
  });
}

TEST_P(Team, SummariesAndRefreshesGiveEachTilesMaximum) {
  for_each_layout(random, [](TestRow& test) {
    const Row& row = test.row;
    const TestSummary summary(row, Noise(0, 0));
    std::vector<float> tile_max(summary.arrays.tile_max(), summary.arrays.tile_max() + row.tiles());
    EXPECT_EQ(test.maxima(), tile_max);
    EXPECT_EQ(SerialTeam<>::sum(row.size, [&](int id) { return std::isnan(row.stored(id)); }),
              SerialTeam<>::sum(strips_for(row.size),
                                [&](int i) { return summary.arrays.strip_nans()[i].total(); }));

    test.edit();
    std::vector<float> want = tile_max;
    std::vector<std::uint32_t> stale(row.tiles());
    for (int tile = 0; tile < row.tiles(); tile += 3) {
      stale[tile] = 4;
      want[tile] = test.maxima()[tile];
    }
    on_block([&] { refresh_tiles<Rows::kAny>(row, stale.data(), tile_max.data()); });
    EXPECT_EQ(want, tile_max);
  });
}

// A copy in shared memory, where a team keeps its rows.
const Row& shared(const Row& row) {
  Block::once([&] {
    team_memory().work.raw = row;
    team_memory().num_queued = team_memory().num_found = 0;
  });
  return team_memory().work.raw;
}

void check_passes(const Row& row, const Band& band, std::uint64_t seed) {
  std::vector<Key> members;
  for (int id = 0; id < row.size; ++id) {
    if (band.contains(row.key(id))) members.push_back(row.key(id));
  }
  std::sort(members.begin(), members.end());
  const auto count = static_cast<int>(members.size());
  EXPECT_EQ(count, agreed([&] { return count_band<false>(shared(row), band, nullptr); }));
  const auto ends = agreed([&] {
    const Extent extent = band_extent(row, band);
    return std::pair{extent.lowest, extent.highest};
  });
  std::vector<std::uint32_t> bitmap(words_for(row.size));
  std::vector<std::uint32_t> members_bitmap = bitmap;
  for (const Key key : members) members_bitmap[id_of(key) >> 5] |= bit_of(id_of(key));
  EXPECT_EQ(count, agreed([&] { return count_band<false>(shared(row), band, bitmap.data()); }));
  EXPECT_EQ(members_bitmap, bitmap);
  if (count == 0) return [&] { EXPECT_EQ(std::pair(kInfinity, -kInfinity), ends); }();
  EXPECT_EQ(std::pair(value_of(members.front()), value_of(members.back())), ends);

  std::vector<Key> got(count);
  EXPECT_GT(agreed([&] { return collect_band(shared(row), band, got.data() + 1, count - 1); }),
            count - 1);
  EXPECT_EQ(count, agreed([&] { return collect_band(shared(row), band, got.data(), count); }));
  std::sort(got.begin(), got.end());
  EXPECT_EQ(members, got);

  const Draw draw{Scale::of(value_of(members.back()), 0.6F), Noise(seed, 0)};
  const DepthTerm term{draw.scale};
  Sums<DepthTerm> sums{};
  Key best = 0;
  for (const Key key : members) {
    best = std::max(best, draw.score(value_of(key), id_of(key), draw.noise.hash(id_of(key))));
    if (value_of(key) < draw.scale.floor) continue;
    for (int n = 0; n < 2; ++n) sums[n] += truncate_term(term(value_of(key))[n]);
  }
  const auto sum_in = [&](TileRange range) {
    return agreed([&] { return sum_band(row, range, band.at_least(draw.scale.floor), term); });
  };
  EXPECT_EQ(sums, sum_in(all_tiles(row)));
  const auto split = static_cast<int>(seed % (row.tiles() + 1));
  const std::array parts = {sum_in({0, split}), sum_in({split, row.tiles()})};
  EXPECT_EQ(sums, (Sums<DepthTerm>{parts[0][0] + parts[1][0], parts[0][1] + parts[1][1]}));

  const TestSummary summary(row, draw.noise);
  for (const float* noise : std::array<const float*, 2>{nullptr, summary.arrays.tile_noise()})
    EXPECT_EQ(best, agreed([&] {
                return draw_in_band(shared(row), band, draw, noise, Draw::initial_best());
              }));
}

TEST_P(Team, PassesSeeExactlyTheBand) {
  for_each_layout(random, [&](TestRow& test) {
    const Row& row = test.row;
    const auto any_key = [&] { return row.key(static_cast<int>(random() % row.size)); };
    for (int trial = 0; trial < 8; ++trial) {
      if (trial >= 2) test.edit(std::array{1.0F, 1.5F, 0.6F}[trial / 2 - 1]);
      const Key a = any_key();
      const Key b = any_key() + random() % 2;
      const Band band = trial % 2 == 0 ? Band::everything()
                                       : Band::everything().within(std::min(a, b), std::max(a, b));
      if (!band.empty()) check_passes(row, band, random());
    }
  });
}

TEST_P(Team, PassesCoverRowsWithMoreTilesThanOneListHolds) {
  const TestRow test(DType::bfloat16, kSharedTiles * kTileSize + 300, 0, random);
  check_passes(test.row, Band::everything().at_least(3), 1);
}

}  // namespace
}  // namespace samedraw::cuda
