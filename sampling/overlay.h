// Changes a row's logits without writing to the caller's, or copying them.
#pragma once

#include "sampling/row.h"
#include "sampling/team.h"

namespace samedraw {

// `change` and `ban` are for callbacks, after the collective `allow_changes` or `allow_bans`.
// All changes come before all bans and masks.
template <class Team>
class Overlay {
 public:
  SAMEDRAW_TEAM Overlay(Team& team, const Row& raw)
      : team_(team), scratch_(team.scratch()), row_(raw) {}

  // The row as edited so far. Its tile maxima are right only after `settle`.
  [[nodiscard]] SAMEDRAW_TEAM const Row& row() const { return row_; }

  SAMEDRAW_TEAM void allow_changes() {
    if (row_.touched != nullptr) return;
    open();
    fill(scratch_.touched, 0);
    row_.touched = scratch_.touched;
    row_.edited = scratch_.edited;
  }

  // At most one callback of a collective call may change a given token.
  template <class F>
  SAMEDRAW_TEAM void change(int id, F edit) const {
    std::uint32_t& word = scratch_.touched[id >> 5];
    const float old =
        (Team::load(word) & bit_of(id)) != 0 ? scratch_.edited[id] : clean(row_.stored(id));
    const float x = clean(edit(old));
    scratch_.edited[id] = x;
    Team::set_bits(word, bit_of(id));
    note(id, greater(old, x));
  }

  SAMEDRAW_TEAM void allow_bans() {
    if (row_.allowed != nullptr) return;
    open();
    fill(scratch_.allowed, ~0U);
    row_.allowed = scratch_.allowed;
  }

  SAMEDRAW_TEAM void ban(int id) const {
    std::uint32_t& word = scratch_.allowed[id >> 5];
    if ((Team::load(word) & bit_of(id)) == 0) return;
    Team::clear_bits(word, bit_of(id));
    const bool touched = row_.touched != nullptr && (row_.touched[id >> 5] & bit_of(id)) != 0;
    note(id, touched ? row_.edited[id] : row_.stored(id));
  }

  // Bans the tokens whose bit in word(w) is 0.
  template <class F>
  SAMEDRAW_TEAM void mask(F word) {
    allow_bans();
    std::uint32_t* allowed = scratch_.allowed;
    std::uint32_t* stale = scratch_.stale;
    team_.for_each(words_for(row_.size), [=](int w) { allowed[w] &= word(w); });
    team_.for_each(row_.tiles(), [=](int tile) {
      for (int w = 0; w < kTileWords; ++w) stale[tile] |= ~allowed[tile * kTileWords + w];
    });
  }

  // Bans every token but `ids`. It must be the first ban or mask.
  SAMEDRAW_TEAM void keep_only(const std::int32_t* ids, int count) {
    mask([](int) { return 0U; });
    team_.for_each(count,
                   [&](int i) { Team::set_bits(scratch_.allowed[ids[i] >> 5], bit_of(ids[i])); });
  }

  // Puts a dense row in place of the caller's and of all edits.
  SAMEDRAW_TEAM void replace(const float* values) {
    row_ = {values, DType::float32, row_.size, scratch_.tile_max};
    team_.for_each(row_.tiles(), [&](int tile) { scratch_.stale[tile] = 1; });
  }

  SAMEDRAW_TEAM const Row& settle() {
    if (is_open()) {
      team_.refresh(row_, scratch_.stale, scratch_.tile_max);
      std::uint32_t* stale = scratch_.stale;
      team_.for_each(row_.tiles(), [=](int tile) { stale[tile] = 0; });
    }
    return row_;
  }

 private:
  [[nodiscard]] SAMEDRAW_TEAM bool is_open() const { return row_.tile_max == scratch_.tile_max; }

  SAMEDRAW_TEAM void open() {
    if (is_open()) return;
    team_.for_each(row_.tiles(), [from = row_.tile_max, to = scratch_.tile_max,
                                  stale = scratch_.stale](int tile) {
      to[tile] = from[tile];
      stale[tile] = 0;
    });
    row_.tile_max = scratch_.tile_max;
  }

  SAMEDRAW_TEAM void fill(std::uint32_t* bitmap, std::uint32_t word) {
    team_.for_each(row_.tiles() * kTileWords, [=](int w) { bitmap[w] = word; });
  }

  // Only an edit that reaches a tile's maximum can move it, so most edits cost no rescan.
  SAMEDRAW_TEAM void note(int id, float x) const {
    const auto tile = static_cast<unsigned>(id) / kTileSize;
    if (x >= scratch_.tile_max[tile]) Team::set_bits(scratch_.stale[tile], 1);
  }

  Team& team_;
  Scratch scratch_;
  Row row_;
};

}  // namespace samedraw
