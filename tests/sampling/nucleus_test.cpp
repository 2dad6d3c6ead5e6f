// Top-p, by rejection and by selection, against a cut in the sorted row.
#include "sampling/row/nucleus.h"

#include <gtest/gtest.h>

#include "tests/sampling/rows.h"
#include "tests/sampling/scalar_team.h"

namespace samedraw {
namespace {

class BoundingTeam : public ScalarTeam {
 public:
  explicit BoundingTeam(MassBounds total) : total_(total) {}
  [[nodiscard]] MassBounds bound_total(const Row& /*row*/, const Scale& /*scale*/) const {
    return total_;
  }

 private:
  MassBounds total_;
};

// Its rough masses are as wrong as they may be: too large on one side of a key, and too small on
// the other.
class RoughTeam : public ScalarTeam {
 public:
  RoughTeam(Key pivot, bool inflates_ahead) : pivot_(pivot), inflates_ahead_(inflates_ahead) {}

  [[nodiscard]] RoughMass rough_mass(const Row& row, const Band& band, const Scale& scale) const {
    double sum = 0;
    for (const Key key : keys_in(row, band)) {
      sum += std::exp(scale.relative(value_of(key))) *
             ((key > pivot_) == inflates_ahead_ ? RoughMass::kExcess * (1 + RoughMass::kRounding)
                                                : 1 - RoughMass::kRounding);
    }
    return {sum};
  }

 private:
  Key pivot_;
  bool inflates_ahead_;
};
static_assert(kHasRoughMass<RoughTeam> && !kHasRoughMass<BoundingTeam>);

// A row in order, and the mass ahead of each of its tokens.
struct SortedRow {
  SortedRow(const TestRow& row, float temperature)
      : keys(row.sorted()), scale(Scale::of(value_of(keys.at(0)), temperature)) {
    for (const Key key : keys) {
      ahead.push_back(total);
      total += scale.mass(value_of(key));
    }
  }

  // The place of the winner among the tokens that top-p keeps.
  [[nodiscard]] std::size_t winner(double share, const Noise& noise) const {
    std::vector<Key> scores;
    for (std::size_t i = 0; i < keys.size() && ahead[i] < mass_for(share, total); ++i) {
      const int id = id_of(keys[i]);
      scores.push_back(Draw{scale, noise}.score(value_of(keys[i]), id, noise.hash(id)));
    }
    return std::ranges::max_element(scores) - scores.begin();
  }

  std::vector<Key> keys;
  Scale scale;
  std::vector<Mass> ahead;
  Mass total = 0;
};

// Returns how many draws were rejected.
int expect_winner(const Row& row, const SortedRow& sorted, double share, const Noise& noise) {
  const Mass total = sorted.total;
  int rejected = 0;
  const auto expect = [&](auto team, const std::string& name) {
    Distribution kept(team, row, sorted.scale.temperature);
    Nucleus nucleus(kept, share);
    int token = kept.draw(noise);
    for (; !nucleus.accept(token); ++rejected) token = kept.draw(noise);
    EXPECT_EQ(token, id_of(sorted.keys[sorted.winner(share, noise)]))
        << "top-p " << share << ", from " << name;
  };
  for (const MassBounds bounds : {MassBounds{}, MassBounds{total, total},
                                  MassBounds{total - total / 100, total + total / 1000}}) {
    expect(BoundingTeam(bounds), concat("a total of at least ", bounds.least));
  }
  const Key first_drawn = sorted.keys[sorted.winner(1, noise)];
  expect(RoughTeam(first_drawn, true), "rough masses that are too large ahead");
  expect(RoughTeam(first_drawn, false), "rough masses that are too large behind");
  return rejected;
}

TEST(Nucleus, GivesTheWinnerOfTheTokensThatTopPKeeps) {
  int seed = 0;
  int rejected = 0;
  for (const Shape shape : kShapes) {
    for (const int size : {1, 130, 3001}) {
      ++seed;
      TestRow row(shape, kDTypes[seed % 3], size, seed);
      if (seed % 2 == 0) row.edit();
      if (row.sorted().empty() || value_of(row.sorted()[0]) == kInfinity) continue;
      for (const float temperature : {0.6F, 1.5F, 20.0F}) {
        SCOPED_TRACE(concat(row.name(), ", temperature ", temperature));
        const SortedRow sorted(row, temperature);
        const Noise noise(seed, static_cast<int>(10 * temperature));
        // The last two just keep and just drop the winner of the whole row.
        const double edge = static_cast<double>(sorted.ahead[sorted.winner(1, noise)]) /
                            static_cast<double>(sorted.total);
        for (const double share : {0.4, 0.95, 0.999999, edge + 1e-10, edge - 1e-10}) {
          if (share > 0 && share < 1) rejected += expect_winner(row.row(), sorted, share, noise);
        }
      }
    }
  }
  EXPECT_GT(rejected, 100);
}

// A peaked row is cut under bounds on its total. Shares that end at a token leave those in doubt.
TEST(TopP, KeepsWhatTheExactTotalKeeps) {
  int seed = 0;
  for (const Shape shape : kShapes) {
    TestRow row(shape, kDTypes[seed % 3], 20000, seed + 1);
    if (++seed % 2 == 0) row.edit();
    if (row.sorted().empty() || value_of(row.sorted()[0]) == kInfinity) continue;
    for (const float temperature : {0.1F, 0.3F, 0.6F, 20.0F}) {
      const SortedRow sorted(row, temperature);
      std::vector<double> shares{0.3, 0.95, 0.999999};
      for (const std::size_t place : {1, 5}) {
        const Mass ahead = sorted.ahead[lesser(place, sorted.ahead.size() - 1)];
        const double edge = static_cast<double>(ahead) / static_cast<double>(sorted.total);
        shares.insert(shares.end(), {edge - 1e-10, edge + 1e-10});
      }
      for (const double share : shares) {
        if (share <= 0 || share >= 1) continue;
        SCOPED_TRACE(concat(row.name(), ", temperature ", temperature, ", top-p ", share));
        const auto end = std::ranges::lower_bound(sorted.ahead, mass_for(share, sorted.total));
        ScalarTeam team;
        Distribution kept(team, row.row(), temperature);
        kept.keep_mass(share);
        EXPECT_EQ(kept.count(), end - sorted.ahead.begin());
        EXPECT_EQ(kept.total(), end == sorted.ahead.end() ? sorted.total : *end);
      }
    }
  }
}

}  // namespace
}  // namespace samedraw
