// Finds where a top-k, top-p or typical-p cut falls in a row, without sorting it.
//
// This is a weighted selection with sampled pivots, like Floyd-Rivest. The cut lies in an interval
// of levels. Each round splits that interval, and weighs one part with a pass over the row, until
// the cut is in a part small enough to list. The first split is a given bracket, or else comes from
// the tile maxima, which is all that a peaked row needs. Later ones come from a sample of the row.
// Weights are integers, so the splits decide how long this takes and never what it finds.
#pragma once

#include "sampling/row/ranking.h"
#include "sampling/row/row.h"
#include "sampling/row/team.h"

namespace samedraw {

template <class Team>
class Selection {
 public:
  // `total` is the weight of the ranking's band, or 0 if that is not known.
  SAMEDRAW_TEAM Selection(Team& team, const Row& row, const Ranking& ranking, Mass need, Mass total)
      : team_(team),
        row_(row),
        ranking_(ranking),
        lo_(ranking.lowest()),
        hi_(ranking.highest()),
        need_(need),
        total_(total) {}

  // Narrows the search to a bracket that holds the cut.
  SAMEDRAW_TEAM void start_in(const CutBracket& bracket) {
    lo_ = greater(lo_, bracket.band.lo);
    hi_ = lesser(hi_, bracket.band.hi);
    take(bracket.above);
    total_ = bracket.inside;
    bracketed_ = true;
  }

  // The highest level at which the weight reaches `need`, or the lowest level if none does.
  SAMEDRAW_TEAM Level find() {
    for (int round = 0; lo_ < hi_; ++round) {
      const Split split = round == 0 ? first_split() : split_by_sample();
      const Mass want = wanted(split.from_top);
      const int count = split.small ? collect(split) : kRoom + 1;
      Mass weight = 0;
      if (count <= kRoom) {
        const Cut cut = select(team_.scratch().list, count, ranking_, split.from_top, want);
        if (cut.total >= want) {
          finish(split, count, cut);
          return cut.level;
        }
        weight = cut.total;
      } else {
        weight = split.from_top ? weigh_from(split.lo) : total_ - weigh_from(split.hi + 1);
      }
      if (total_ == 0 && weight < want) {
        total_ = split.lo == lo_ ? weight : weigh_from(lo_);
        if (total_ < need_) break;
      }
      narrow(split, weight, weight >= want);
    }
    return lo_;
  }

  // How many keys `find` left in the team's list, if they include all that it took. Else -1.
  [[nodiscard]] SAMEDRAW_TEAM int listed() const { return listed_; }

  // The mass that a top-p keeps, if `find` did not list its tokens but learnt it. Else 0.
  [[nodiscard]] SAMEDRAW_TEAM Mass mass_taken() const { return mass_taken_; }

 private:
  static constexpr int kRoom = Team::kListSize;
  static constexpr int kProbes = kRoom < 2048 ? kRoom : 2048;
  // After this many rounds the interval is halved instead, which bounds the cost of any row.
  static constexpr int kSampledRounds = 8;

  // A part of the interval that shares one end with it.
  struct Split {
    Level lo;
    Level hi;
    bool from_top;
    bool small;  // likely to fit the list
  };

  [[nodiscard]] SAMEDRAW_TEAM Split split_at(Level level, bool from_top, bool small) const {
    // A part too large to list must be smaller than the interval, or the round would make no
    // progress.
    const Level margin = small ? 0 : 1;
    if (from_top) return {lesser(greater(level, lo_ + margin), hi_), hi_, true, small};
    return {lo_, greater(lesser(level, hi_ - margin), lo_), false, small};
  }

  // The weight up to and including the cut, counted from one end of the interval.
  [[nodiscard]] SAMEDRAW_TEAM Mass wanted(bool from_top) const {
    return from_top ? need_ : total_ - need_ + 1;
  }

  SAMEDRAW_TEAM void take(Mass weight) {
    taken_ += weight;
    need_ -= weight;
  }

  SAMEDRAW_TEAM void narrow(const Split& split, Mass weight, bool holds_cut) {
    if (holds_cut) {
      if (!split.from_top) take(total_ - weight);
      lo_ = split.lo;
      hi_ = split.hi;
      total_ = weight;
    } else if (split.from_top) {
      hi_ = split.lo - 1;
      take(weight);
      total_ -= weight;
    } else {
      lo_ = split.hi + 1;
      total_ -= weight;
    }
  }

  // The `count` keys of `split` are in the team's list, and hold the cut.
  SAMEDRAW_TEAM void finish(const Split& split, int count, const Cut& cut) {
    if (split.hi == ranking_.highest()) {
      listed_ = count;
    } else if (ranking_.by_mass && !ranking_.by_distance && !ranking_.scale.infinite()) {
      const auto mass_of = [keys = team_.scratch().list, scale = ranking_.scale, cut](int i) {
        // Branch-free, since the test is unpredictable. Dropped keys are raised to the cut, to keep
        // them in `weight`'s range.
        const float x = value_of(greater(keys[i], cut.level));
        return truncate_term(scale.weight(scale.gap(x))) * Mass{keys[i] >= cut.level};
      };
      const Mass above = split.from_top ? taken_ : taken_ + total_ - cut.total;
      mass_taken_ = above + team_.sum(count, mass_of);
    }
  }

  SAMEDRAW_TEAM Split first_split() {
    return bracketed_ ? split_at(lo_, true, true) : split_by_tiles();
  }

  // Selects among the maxima of groups of tiles. Each is some token's logit, so their cut is a
  // lower bound on the row's.
  SAMEDRAW_TEAM Split split_by_tiles() {
    const int tiles = row_.tiles();
    const Mass enough = ranking_.by_mass ? 256 : greater<Mass>(3 * need_, 32);
    const auto groups = static_cast<int>(lesser<Mass>(enough, lesser(tiles, kProbes)));
    Key* keys = team_.scratch().spare;
    team_.for_each(groups, [=, tile_max = row_.tile_max](int group) {
      float highest = -kInfinity;
      for (int tile = group; tile < tiles; tile += groups)
        highest = greater(highest, tile_max[tile]);
      keys[group] = last_key(highest);
    });
    Level likely = 0;
    if (!ranking_.by_distance) {
      if (ranking_.by_mass && need_ < total_) {
        // Real models put their likely tokens in a few tiles, which makes that bound loose. So also
        // guess that the last token kept weighs at least 1/512 of the mass that is dropped.
        const double least = static_cast<double>(total_ - need_) / (512 * kTopMass);
        const Scale& scale = ranking_.scale;
        likely = last_key(round_up(scale.top + scale.temperature * logarithm(lesser(least, 1.0))));
      }
      const Cut cut = team_.select(keys, groups, ranking_, need_);
      if (cut.total >= need_) return split_at(greater(likely, cut.level), true, true);
      if (total_ != 0 && cut.total < need_ / 16) return split_by_sample();
    }
    // The maxima give no bound. Splitting off the heaviest tokens lets a sample estimate the rest
    // well.
    const Key lowest = ~team_.max(groups, Key{0}, [=](int group) { return ~keys[group]; });
    return split_at(greater(likely, ranking_.level(lowest)), true, true);
  }

  SAMEDRAW_TEAM Split split_by_sample() {
    if (samples_ >= kSampledRounds) return split_at(hi_ - (hi_ - lo_) / 2, true, true);
    const int stride = (row_.size + kProbes - 1) / kProbes;
    const int probes = row_.size / stride;
    // Every second round reuses the sampled tokens, since it is usually the last round.
    Key* probed = team_.scratch().spare;
    if (samples_++ % 2 == 0) {
      team_.for_each(probes, [=, row = row_, first = samples_ * kProbes](int i) {
        const std::uint32_t random = static_cast<std::uint32_t>(first + i) * 0x9e3779b1U;
        probed[i] = row.key(i * stride + static_cast<int>((std::uint64_t{random} * stride) >> 32));
      });
    }
    Key* keys = team_.scratch().list;
    const int count =
        team_.compact(probes, keys, [probed, parts = ranking_.between(lo_, hi_)](int i) {
          const Key key = probed[i];
          return key & (0 - (Key{parts[0].contains(key)} | Key{parts[1].contains(key)}));
        });
    if (count * stride <= kRoom / 4) return split_at(lo_, true, true);

    // Counts from the nearer end of the interval, where the sample's error is smaller.
    const bool from_top = need_ <= total_ - need_;
    const Mass want = wanted(from_top) / stride + 1;
    const Cut estimate = select(keys, count, ranking_, from_top, want);
    int rank = count / 2 + 1;
    bool small = false;
    if (estimate.total >= want) {
      rank = static_cast<int>(team_.sum(count, [&](int i) {
        const Level level = ranking_.level(keys[i]);
        return from_top ? level >= estimate.level : level <= estimate.level;
      }));
      // Overshoots by 2.5 standard deviations, so that the part is likely to hold the cut.
      const int padded =
          rank + 2 + static_cast<int>(2.5F * __builtin_sqrtf(static_cast<float>(rank)));
      small = padded * stride <= kRoom * 3 / 4;
      if (!small) return split_at(estimate.level, from_top, false);
      rank = padded;
    }
    if (rank > count) return split_at(lo_, true, true);
    Ranking by_count = ranking_;
    by_count.by_mass = false;
    return split_at(select(keys, count, by_count, from_top, rank).level, from_top, small);
  }

  SAMEDRAW_TEAM Cut select(const Key* keys, int count, Ranking ranking, bool from_top, Mass want) {
    ranking.flip = from_top ? 0 : ~Level{0};
    const Cut cut = team_.select(keys, count, ranking, want);
    return {cut.level ^ ranking.flip, cut.total};
  }

  SAMEDRAW_TEAM int collect(const Split& split) {
    int count = 0;
    for (const Band& part : ranking_.between(split.lo, split.hi)) {
      if (part.empty() || count > kRoom) continue;
      count += team_.collect(row_, part, team_.scratch().list + count, kRoom - count);
    }
    return count;
  }

  // The weight of the interval from `level` up. It sums everything from `level` up and subtracts
  // `taken_`, since a band with no upper edge is quicker to sum.
  SAMEDRAW_TEAM Mass weigh_from(Level level) {
    if (level > hi_) return 0;
    if (level == lo_ && total_ != 0) return total_;
    const Band band = ranking_.by_mass ? ranking_.from(level).at_least(ranking_.scale.floor)
                                       : ranking_.from(level);
    if (band.empty()) return 0;
    if (ranking_.by_mass && !ranking_.scale.infinite()) {
      return team_.sum_terms(row_, band, MassTerm{ranking_.scale})[0] - taken_;
    }
    const Mass each = ranking_.by_mass ? ranking_.scale.mass(kInfinity) : 1;
    return each * team_.sum_terms(row_, band, CountTerm{})[0] - taken_;
  }

  Team& team_;
  const Row& row_;
  const Ranking& ranking_;
  // The cut is in [lo_, hi_], whose tokens weigh total_, of which need_ are still to be taken.
  Level lo_;
  Level hi_;
  Mass need_;
  Mass total_;
  Mass taken_ = 0;  // the weight above hi_
  bool bracketed_ = false;
  int samples_ = 0;
  int listed_ = -1;
  Mass mass_taken_ = 0;
};

}  // namespace samedraw
