// The Team of the fast path, for requests with `Plan::common` and rows of up to kSharedTiles. The
// pipeline leaves the rarer features out for it, and it cuts rows only by a short sorted list.
// Where that does not do, as for a flat row or one with +inf, it gives up, and `BlockTeam` samples
// the row again.
//
// A step's time is mostly that of fetching and issuing each instruction once, so what counts is how
// short this path is.
#pragma once

#include "sampling/cuda/teams/shortlist.h"
#include "sampling/cuda/teams/team.h"

namespace samedraw::cuda {

class FastTeam : public BlockTeam {
 public:
  static constexpr bool kFastPath = true;
  static constexpr bool kSelects = false;
  static constexpr bool kInfiniteLogits = false;
  static constexpr bool kAllFilters = false;
  static constexpr bool kLongLists = false;
  static constexpr bool kPartialScores = false;
  static constexpr bool kDenseRows = false;
  static constexpr bool kSpecialisedEdits = false;

  [[nodiscard]] SAMEDRAW_DEVICE static bool gave_up() { return team_memory().gave_up; }

  [[nodiscard]] SAMEDRAW_DEVICE static Scratch scratch() { return scratch_for(true); }
  // This team is the first to work on its row, and samples only one.
  SAMEDRAW_DEVICE static void start_row(const RowWork& work) { load_summary(work, true, true); }

  // Sums even when the block has the row to itself, since `cut_by_mass` needs the total.
  SAMEDRAW_DEVICE static void share_total(const Row& row, float temperature, bool entropy) {
    own_total(row, temperature, entropy);
  }

  // Gives up on a row with +inf, and reports it as empty so that the pipeline stops.
  SAMEDRAW_DEVICE static float highest(const float* values, int n) {
    const float top = top_of(values, n);
    if (top != kInfinity) return top;
    give_up();
    return -kInfinity;
  }

  template <class Term>
  SAMEDRAW_DEVICE static Sums<Term> sum_terms(const Row& row, const Band& band, const Term& term) {
    if constexpr (std::is_same_v<Term, CountTerm>) {
      return {static_cast<std::uint64_t>(count_band<true>(row, band, nullptr))};
    } else {
      return BlockTeam::sum_terms(row, band, term);
    }
  }

  template <class N>
  SAMEDRAW_DEVICE static Key draw(const Row& row, const Band& band, const DrawWith<N>& draw,
                                  Key best) {
    if constexpr (std::is_same_v<N, Noise>) {
      if (team_memory().assignment.has_noise) return draw_from_row(row, band.lo, draw);
    }
    return BlockTeam::draw(row, band, draw, best);
  }

  template <class N>
  SAMEDRAW_DEVICE static Key draw_listed(int size, const Band& band, const DrawWith<N>& draw) {
    return uniform_in_warp(draw_from_list(size, band.lo, draw, Draw::initial_best()));
  }

  // The cut after a band's first `count` tokens. `listed` of them are in the list already, or -1.
  // Here and below, a band that is not listed has no upper edge.
  SAMEDRAW_DEVICE static ListedCut cut_by_count(const Row& row, const Band& band, float top,
                                                int listed, int count) {
    if (listed < 0) {
      const float lowest = greater(value_of(band.lo), reached_by_tiles(row, top, count));
      listed = list_from(row, lowest);
      if (listed > kListSize) listed = list_fewer(row, top, lowest, count);
      if (!fits(listed)) return {band.lo, 0};
      sort_listed(top, listed, count);
    }
    return listed < count ? ListedCut{band.lo, listed} : after(count);
  }

  // The cut after `share` of a band's mass. If a filter has narrowed the band, all of it is listed.
  SAMEDRAW_DEVICE static ListedCut cut_by_mass(const Row& row, const Band& band, const Scale& scale,
                                               int listed, double share) {
    Mass total = 0;
    if (listed < 0) {
      listed = kListSize + 1;
      if (band.lo != Band::everything().lo) {
        listed = list_from(row, value_of(band.lo));
      } else if (const SharedTotal* summed = find_total(row, scale)) {
        total = summed->sums[0];
        listed = list_nucleus(row, scale, share, total).listed;
      }
      if (!fits(listed)) return {band.lo, 0};
      sort_listed(scale.top, listed, listed);
    }
    return after(count_to_mass(scale, listed, band.lo, share, total));
  }

  // For top-p by rejection. A row with its tiles' noise is quicker to draw from as it is.
  SAMEDRAW_DEVICE static ListedCut list_head(const Row& row, const Scale& scale, double share,
                                             MassBounds total) {
    if (team_memory().assignment.has_noise || total.most == MassBounds{}.most) return {0, -1};
    const ListedCut head = list_nucleus(row, scale, share, total.most);
    return head.listed <= kListSize ? head : ListedCut{0, -1};
  }

 protected:
  SAMEDRAW_DEVICE static void give_up() {
    once([] { team_memory().gave_up = true; });
  }

  SAMEDRAW_DEVICE static bool fits(int size) {
    if (size > kListSize) give_up();
    return size <= kListSize;
  }

 private:
  // Lists a row's first tokens, in any order, which hold at least `share` of `total`. More than
  // kListSize are `listed` if it cannot.
  SAMEDRAW_OUTLINE static ListedCut list_nucleus(const Row& row, Scale scale, double share,
                                                 Mass total) {
    constexpr ListedCut kTooMany{0, kListSize + 1};
    if (const CutBracket* bracket = bracket_of_top_p()) {
      if (bracket->most_tokens > kListSize) return kTooMany;
      return {bracket->band.lo, list_from(row, value_of(bracket->band.lo))};
    }
    // Guesses that the last token kept weighs at least 1/128 of the mass that is dropped, and lists
    // the tokens above that. Each miss lowers the guess, unless the next list is likely to
    // overflow.
    float least = static_cast<float>(1 - share) * static_cast<float>(total) / (128 * kTopMass);
    const Mass need = mass_for(share, total);
    SAMEDRAW_NO_UNROLL
    for (;; least /= 16) {
      const float lowest = scale.logit_near(least);
      const int size = list_from(row, lowest);
      if (size > kListSize) return kTooMany;
      const auto mass_of = [&](int i) { return scale.mass(value_of(team_memory().list[i])); };
      if (sum(size, mass_of) >= need) return {last_key(lowest), size};
      if (size > kListSize / 8 || least < 1 / kTopMass) return kTooMany;
    }
  }

  SAMEDRAW_DEVICE static ListedCut after(int count) {
    return {team_memory().list[count - 1], count};
  }
};

}  // namespace samedraw::cuda
