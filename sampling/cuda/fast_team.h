// The Team of the fast path, for requests with `Plan::common` and rows of up to kSharedTiles. The
// pipeline leaves the rarer features out for it, and it cuts rows only by a short sorted list.
// Where that does not do, as for a flat row or one with +inf, it gives up, and `BlockTeam` samples
// the row again.
//
// A step's time is mostly that of fetching and issuing each instruction once, so what counts is how
// short this path is.
#pragma once

#include "sampling/cuda/shortlist.h"
#include "sampling/cuda/team.h"

namespace samedraw::cuda {

class FastTeam : public BlockTeam {
 public:
  static constexpr bool kGeneral = false;

  [[nodiscard]] SAMEDRAW_DEVICE static bool gave_up() { return team_memory().gave_up; }

  [[nodiscard]] SAMEDRAW_DEVICE static Scratch scratch() { return scratch_for(true); }
  [[nodiscard]] SAMEDRAW_DEVICE static Summary summarize(const Row& row, std::int64_t index) {
    return load_summary(row, static_cast<int>(index), true);
  }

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

  // Here and below, `row` is `RowWork::raw` or `edited`, and a band that is not listed has no upper
  // edge: it is every token from some logit up.
  template <class Term>
  SAMEDRAW_DEVICE static Sums<Term> sum_terms(const Row& row, const Band& band, const Term& term) {
    if constexpr (std::is_same_v<Term, CountTerm>) {
      return {static_cast<std::uint64_t>(list_from(row, value_of(band.lo), 0))};
    } else if constexpr (std::is_same_v<Term, MassTerm>) {
      Sums<Term> sums{};
      if (cached_sums(row, band, term, sums)) return sums;
      Scale scale = term.scale;
      scale.floor = value_of(band.lo);
      return {mass_in(row, all_tiles(row), scale)};
    } else {
      return BlockTeam::sum_terms(row, band, term);
    }
  }

  template <class N>
  SAMEDRAW_DEVICE static Key draw(const Row& row, const Band& band, const DrawWith<N>& draw,
                                  Key best) {
    const TeamMemory& memory = team_memory();
    const float* noise = memory.assignment.has_noise ? memory.tile_noise.data() : nullptr;
    assume_shared(row.tile_max);
    return draw_in_rounds(row, draw, noise, best, [&](float goal, Key so_far) {
      const int size = list_from(row, value_of(band.lo), kListSize, draw, goal);
      if (!fits(size)) return first_key(kInfinity);
      return uniform_in_warp(draw_from_list(size, 0, draw, so_far));
    });
  }

  template <class N>
  SAMEDRAW_DEVICE static Key draw_listed(int size, const Band& band, const DrawWith<N>& draw) {
    const Key best = uniform_in_warp(draw_from_list(size, band.lo, draw, Draw::initial_best()));
    const TeamMemory& memory = team_memory();
    if (const int sure = memory.sure_keys; sure < size) {
      const auto won = [&](int i) { return id_of(memory.list[sure + i]) == id_of(best) ? 1 : 0; };
      if (max(size - sure, 0, won) != 0) give_up();
    }
    return best;
  }

  // The cut after a band's first `count` tokens. `listed` of them are in the list already, or -1.
  SAMEDRAW_DEVICE static ListedCut cut_by_count(const Row& row, const Band& band, float top,
                                                int listed, int count) {
    if (listed < 0) {
      listed =
          list_from(row, greater(value_of(band.lo), reached_by_tiles(row, top, count)), kListSize);
      if (!fits(listed)) return {band.lo, 0};
      sort_listed(top, listed, count);
    }
    return listed < count ? ListedCut{band.lo, listed} : after(count);
  }

  // The cut after `share` of a band's mass. If a filter has narrowed the band, all of it is listed.
  // With an estimated total this may keep a few tokens too many, which `draw_listed` allows for.
  SAMEDRAW_DEVICE static ListedCut cut_by_mass(const Row& row, const Band& band, const Scale& scale,
                                               int listed, double share) {
    MassBounds total{0, 0};
    if (listed < 0 && band.lo == Band::everything().lo) total = bound_total(row, scale);
    if (total.most == MassBounds{}.most) {
      give_up();
      return {band.lo, 0};
    }
    // Guesses that the last token kept weighs at least 1/128 of the mass that is dropped, and lists
    // the tokens above that. Each miss lowers the guess.
    constexpr float kFirstPart = 1.0F / 128;
    constexpr float kNextPart = 1.0F / 16;
    float least =
        static_cast<float>(1 - share) * static_cast<float>(total.most) * (kFirstPart / kTopMass);
    SAMEDRAW_NO_UNROLL
    for (int size = listed;; least *= kNextPart) {
      if (listed < 0) {
        const float lowest = total.most != 0 ? scale.logit_near(least) : value_of(band.lo);
        size = list_from(row, lowest, kListSize);
        if (!fits(size)) return {band.lo, 0};
        sort_listed(scale.top, size, size);
      }
      // Once every token with a mass is listed, this finds the cut, unless the total is estimated.
      if (const int count = count_to_mass(scale, size, band.lo, share, total)) return after(count);
      if (least < 1 / kTopMass / 4) give_up();
      if (gave_up()) return {band.lo, 0};
    }
  }

 private:
  SAMEDRAW_DEVICE static void give_up() {
    once([] { team_memory().gave_up = true; });
  }

  SAMEDRAW_DEVICE static bool fits(int size) {
    if (size > kListSize) give_up();
    return size <= kListSize;
  }

  template <class N = Noise>
  SAMEDRAW_DEVICE static int list_from(const Row& row, float lowest, int room,
                                       const DrawWith<N>& draw = {Scale::of(0, 1), Noise(0, 0)},
                                       float goal = -kInfinity) {
    list_tokens(row, lowest, room, draw, goal);
    return static_cast<int>(team_memory().num_found);
  }

  SAMEDRAW_DEVICE static ListedCut after(int count) {
    return {team_memory().list[count - 1], count};
  }
};

}  // namespace samedraw::cuda
