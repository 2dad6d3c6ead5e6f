// Selection against a full sort.
#include "sampling/row/select.h"

#include <gtest/gtest.h>

#include "tests/sampling/rows.h"
#include "tests/sampling/scalar_team.h"

namespace samedraw {
namespace {

enum class Measure : std::uint8_t { count, mass, typical };

// The most passes that a selection may make: three in each sampled round and each of 64 halvings.
constexpr int kMostPasses = 3 * (9 + 64);

// How many selections went which way.
struct Routes {
  int in_one_pass = 0;
  int overflowed = 0;
  int from_the_bottom = 0;
  int weighed = 0;
};

// Selects several shares of the ranking's band, with and without knowing its total.
void check(const Row& row, const Ranking& ranking, Routes& routes) {
  std::vector<Key> keys = keys_in(row, ranking.band);
  std::sort(keys.begin(), keys.end(),
            [&](Key a, Key b) { return ranking.level(a) > ranking.level(b); });
  std::vector<Mass> reached(keys.size());
  Mass total = 0;
  for (std::size_t i = 0; i < keys.size(); ++i) reached[i] = total += ranking.weight(keys[i]);

  bool knows_total = row.size % 2 == 0;
  for (const Mass need : {Mass{1}, reached[keys.size() / 200], total / 10 + 1,
                          reached[keys.size() / 2] + 1, total - total / 50, total, total + 1}) {
    knows_total = !knows_total && need <= total;
    SCOPED_TRACE(concat("need ", need, " of ", total, knows_total ? "" : ", not known"));
    ScalarTeam team;
    Selection selection(team, row, ranking, need, knows_total ? total : 0);
    const Level level = selection.find();
    const auto last = std::lower_bound(reached.begin(), reached.end(), need) - reached.begin();
    ASSERT_EQ(level, need > total ? ranking.lowest() : ranking.level(keys[last]));

    const Band band = ranking.from(level);
    const auto kept = [&](Key key) { return band.contains(key); };
    const auto taken = std::partition_point(keys.begin(), keys.end(),
                                            [&](Key key) { return ranking.level(key) >= level; });
    ASSERT_TRUE(std::all_of(keys.begin(), taken, kept) && std::none_of(taken, keys.end(), kept));
    if (const Key* list = team.scratch().list; selection.listed() >= 0) {
      ASSERT_EQ(std::count_if(list, list + selection.listed(), kept), taken - keys.begin());
    }
    if (selection.mass_taken() != 0) {
      ASSERT_EQ(selection.mass_taken(), reached[last]);
      ++routes.weighed;
    }

    ASSERT_LE(team.work.passes, kMostPasses);
    routes.in_one_pass += static_cast<int>(team.work.passes == 1 && selection.listed() >= 0);
    routes.overflowed += static_cast<int>(team.work.overflows > 0);
    routes.from_the_bottom += static_cast<int>(team.work.reversed_selects > 0);
  }
}

Ranking ruler_for(Measure measure, const Band& band, float temperature) {
  return {band, Scale::of(value_of(band.hi), temperature), measure != Measure::count,
          measure == Measure::typical, -0.3F};
}

class Select : public testing::TestWithParam<Measure> {};

TEST_P(Select, CutsWhereAFullSortDoes) {
  Routes routes;
  int seed = 0;
  for (const Shape shape : kShapes) {
    for (const int size : {1, 130, 3001, 20000}) {
      ++seed;
      TestRow row(shape, kDTypes[seed % 3], size, seed);
      if (seed % 5 == 0) row.edit();
      SCOPED_TRACE(row.name());
      const std::vector<Key> keys = row.sorted();
      if (keys.empty()) continue;
      // The whole row, and what earlier filters might leave of it.
      const Band whole = Band::everything().within(0, first_key(value_of(keys[0])));
      const Band middle{keys[keys.size() * 3 / 4], keys[keys.size() / 50]};
      for (const Ranking& ranking :
           {ruler_for(GetParam(), whole, 1), ruler_for(GetParam(), middle, 20)}) {
        // Typical-p leaves a row with infinite logits as it is.
        if (!ranking.by_distance || !ranking.scale.infinite()) check(row.row(), ranking, routes);
      }
    }
  }
  EXPECT_GT(routes.in_one_pass, 0);
  EXPECT_GT(routes.overflowed, 0);
  EXPECT_GT(routes.from_the_bottom, 0);
  EXPECT_EQ(routes.weighed > 0, GetParam() == Measure::mass);
}

std::string name_of(const testing::TestParamInfo<Measure>& measure) {
  return std::array{"Count", "Mass", "Typical"}[measure.index];
}

INSTANTIATE_TEST_SUITE_P(By, Select,
                         testing::Values(Measure::count, Measure::mass, Measure::typical), name_of);

TEST(Selection, TakesOnePassFromABracketThatFitsItsList) {
  const TestRow row(Shape::flat, DType::float32, 20000, 1);
  const std::vector<Key> keys = row.sorted();
  const Ranking ranking = ruler_for(Measure::mass, {Band::everything().lo, keys[0]}, 20);
  std::vector<Mass> ahead{0};
  for (const Key key : keys) ahead.push_back(ahead.back() + ranking.weight(key));
  constexpr int kFirst = 5000;
  for (const int size : {2, ScalarTeam::kListSize, 9000}) {
    const int end = kFirst + size;
    for (const int last : {kFirst, kFirst + size / 2, end - 1}) {
      ScalarTeam team;
      Selection selection(team, row.row(), ranking, ahead[last + 1], ahead.back());
      selection.start_in(
          {{keys[end - 1], keys[kFirst]}, ahead[kFirst], ahead[end] - ahead[kFirst], end});
      EXPECT_EQ(selection.find(), keys[last]);
      if (size > ScalarTeam::kListSize) continue;
      EXPECT_EQ(selection.mass_taken(), ahead[last + 1]);
      EXPECT_EQ(team.work.passes, 1);
    }
  }
}

// Gives samples that say nothing, as a row that was built against the probes would.
class MisledTeam : public ScalarTeam {
 public:
  template <class F>
  static int compact(int /*n*/, Key* /*keys*/, F /*key*/) {
    return 0;
  }
};

TEST(Selection, HalvesItsIntervalWhenSamplesMislead) {
  const TestRow row(Shape::flat, DType::float32, 5000, 1);
  const std::vector<Key> keys = row.sorted();
  const Ranking ranking = ruler_for(Measure::count, {Band::everything().lo, keys[0]}, 1);
  for (const int need : {1500, 2500, 4999}) {
    MisledTeam team;
    EXPECT_EQ(Selection(team, row.row(), ranking, need, 0).find(), keys[need - 1]);
    EXPECT_GT(team.work.overflows, 8);
    EXPECT_LE(team.work.passes, kMostPasses);
  }
}

}  // namespace
}  // namespace samedraw
