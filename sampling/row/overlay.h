// Changes a row's logits without writing to the caller's, or copying them.
#pragma once

#include "sampling/row/row.h"
#include "sampling/row/team.h"

namespace samedraw {

// Whether a team's rows are shards of the vocabulary's, which start at token `first_id()`.
template <class Team>
inline constexpr bool kHasShards = requires(Team team) { team.first_id(); };

// Turns a token's id into its place in one of the team's rows. False if the row does not have it.
template <class Team>
SAMEDRAW_TEAM bool to_column(Team& team, const Row& row, int& id) {
  if constexpr (kHasShards<Team>) {
    id -= team.first_id();
    return id >= 0 && id < row.size;
  }
  return true;
}

// -inf for a token that the row does not have.
template <class Team>
SAMEDRAW_TEAM float logit_of(Team& team, const Row& row, int id) {
  return to_column(team, row, id) ? row.at(id) : -kInfinity;
}

// An edit of a token that is outside a shard does nothing.
// `change` and `ban` edit one token, inside a callback of a team's loop. The whole team must first
// call `allow_changes` or `allow_bans`, which set up the bitmaps.
template <class Team>
class Overlay {
 public:
  SAMEDRAW_TEAM Overlay(Team& team, const Row& raw, const Summary& summary = {})
      : team_(team),
        scratch_(team.scratch()),
        row_(raw),
        masked_tile_max_(summary.masked_tile_max),
        has_prompt_penalty_(summary.has_prompt_penalty) {
    if (!Team::kSpecialisedEdits)
      open();  // once, where the fast path would hold a copy for each edit
  }

  [[nodiscard]] SAMEDRAW_TEAM Team& team() const { return team_; }
  // The row as edited so far. Its tile maxima are right only after `finish`.
  [[nodiscard]] SAMEDRAW_TEAM const Row& row() const { return row_; }

  SAMEDRAW_TEAM void allow_changes() {
    SAMEDRAW_CHECK(row_.allowed == nullptr, "all changes come before all bans and masks");
    SAMEDRAW_CHECK(scratch_.edited != nullptr, "a change has its scratch memory");
    open_for_edits();
    if (row_.touched != nullptr) return;
    fill(scratch_.touched, 0);
    row_.touched = scratch_.touched;
    row_.edited = scratch_.edited;
  }

  // At most one callback of a collective call may change a given token.
  template <class F>
  SAMEDRAW_TEAM void change(int id, F edit) const {
    SAMEDRAW_CHECK(row_.touched != nullptr, "allow_changes comes before a change");
    if (!to_column(team_, row_, id)) return;
    const float old = is_changed(id) ? scratch_.edited[id] : row_.untouched(id, row_.stored(id));
    write(id, old, edit(old));
  }

  // Inside a callback, as `change` is.
  [[nodiscard]] SAMEDRAW_TEAM bool has_changed(int id) const {
    return to_column(team_, row_, id) && is_changed(id);
  }

  // Sets distinct tokens id(i) to edit(id(i), its logit, detail(i)).
  template <class Id, class Detail, class F>
  SAMEDRAW_TEAM void change_each(int n, Id id, Detail detail, F edit) {
    SAMEDRAW_CHECK(row_.repeated == nullptr, "change_each comes before penalise_unchanged");
    const bool first = row_.touched == nullptr;
    allow_changes();
    if constexpr (kHasShards<Team>) {
      return team_.for_each(
          n, [&](int i) { change(id(i), [&](float x) { return edit(id(i), x, detail(i)); }); });
    }
    if constexpr (Team::kOneThread) return change_in_blocks(n, first, id, detail, edit);
    struct Read {
      int id;
      std::uint32_t stored;
      decltype(detail(0)) more;
    };
    // The lambdas capture copies, so that the compiler need not reload them after each store.
    team_.for_each_read(
        n, [=, row = row_](int i) { return Read{id(i), row.stored_bits(id(i)), detail(i)}; },
        [=, self = *this](int /*i*/, const Read& read) {
          const bool changed = !first && self.is_changed(read.id);
          const float old =
              changed ? self.scratch_.edited[read.id] : clean(self.row_.decode(read.stored));
          self.write(read.id, old, edit(read.id, old, read.more));
        });
  }

  // Gives the repetition penalty to the tokens of a bitmap over the vocabulary, except for those
  // that are changed already.
  SAMEDRAW_TEAM void penalise_unchanged(const std::uint32_t* tokens, float penalty) {
    if constexpr (kHasShards<Team>) {
      fill(scratch_.repeated, 0);
      copy_words(own_words([=](int w) { return tokens[w]; }), scratch_.repeated);
      tokens = scratch_.repeated;
    }
    open();
    row_.repeated = tokens;
    row_.repetition = penalty;
    // A change has flagged its tile if the logit before it reached the maximum. That covers a
    // penalty that lowers logits, and not one that raises them.
    if (has_prompt_penalty_ && (penalty > 1 || row_.touched == nullptr)) return;
    open_for_edits();
    const std::uint32_t* unseen = has_prompt_penalty_ ? row_.touched : tokens;
    team_.for_each(row_.tiles(), [=, stale = scratch_.stale](int tile) {
      std::uint32_t any = 0;
      for (int w = tile * kTileWords; w < (tile + 1) * kTileWords; ++w)
        any |= tokens[w] & unseen[w];
      stale[tile] |= any;
    });
  }

  // A cleared bitmap for `change_flagged`, which lasts until the first ban. Not for a shard.
  SAMEDRAW_TEAM std::uint32_t* new_bitmap() {
    allow_changes();
    fill(scratch_.allowed, 0);
    return scratch_.allowed;
  }

  // Sets each token in the bitmap from `new_bitmap` to edit(its logit). It works 32 tokens at a
  // time, which pays only when many are flagged.
  template <class F>
  SAMEDRAW_TEAM void change_flagged(F edit) {
    if (!Team::kSpecialisedEdits || row_.dtype != DType::bfloat16 || row_.repeated != nullptr) {
      change_words(edit, [row = row_](int id) { return row.untouched(id, row.stored(id)); });
    } else {
      change_words(edit, [data = static_cast<const std::uint16_t*>(row_.data)](int id) {
        return from_bfloat16(data[id]);
      });
    }
  }

  SAMEDRAW_TEAM void allow_bans() {
    open_for_edits();
    if (row_.allowed == scratch_.allowed) return;
    fill(scratch_.allowed, ~0U);
    if (const std::uint32_t* borrowed = row_.allowed)
      copy_words([=](int w) { return borrowed[w]; }, scratch_.allowed);
    row_.allowed = scratch_.allowed;
  }

  SAMEDRAW_TEAM void ban(int id) const {
    SAMEDRAW_CHECK(row_.allowed == scratch_.allowed, "allow_bans comes before a ban");
    if (!to_column(team_, row_, id)) return;
    SAMEDRAW_CHECK(id >= 0 && id < row_.size, "a banned token is inside its row");
    std::uint32_t& word = scratch_.allowed[id >> 5];
    if ((Team::load(word) & bit_of(id)) == 0) return;
    Team::clear_bits(word, bit_of(id));
    const bool touched = row_.touched != nullptr && (row_.touched[id >> 5] & bit_of(id)) != 0;
    flag_if_stale(id, touched ? row_.edited[id] : row_.untouched(id, row_.stored(id)));
  }

  // Bans each id(i) that is not negative. Every tile with a ban is then rescanned, so `ban` is
  // quicker for a few tokens. Not for a shard.
  template <class F>
  SAMEDRAW_TEAM void ban_each(int n, F id) {
    allow_bans();
    team_.for_each(n, [=, allowed = scratch_.allowed](int i) {
      const int token = id(i);
      if (token >= 0) Team::clear_bits(allowed[token >> 5], bit_of(token));
    });
    flag_masked_tiles();
  }

  // Bans the tokens whose bit in word(w) is 0.
  template <class F>
  SAMEDRAW_TEAM void mask(F word) {
    clear_bits(word);
    flag_masked_tiles();
  }

  // `mask` for a grammar or a list of allowed tokens. If the first read has already found the tile
  // maxima under these, it needs no rescan. Until another ban follows, it needs no copy either.
  SAMEDRAW_TEAM void mask_summarized(const std::uint32_t* bitmap) {
    if (!kHasShards<Team> && masked_tile_max_ != nullptr && row_.allowed == nullptr) {
      open();
      row_.allowed = bitmap;
      return;
    }
    clear_bits([=](int w) { return bitmap[w]; });
    if (masked_tile_max_ == nullptr) flag_masked_tiles();
  }

  // Bans every token but `ids`, in a row that starts at `first_id`. Ids outside it are skipped.
  SAMEDRAW_TEAM void keep_only(IdSpan ids, int first_id) {
    SAMEDRAW_CHECK(row_.allowed == nullptr, "keep_only is the first ban or mask");
    mask([](int) { return 0U; });
    team_.for_each(size_of(ids), [&](int i) {
      if (ids[i] < first_id || ids[i] - first_id >= row_.size) return;
      const int id = ids[i] - first_id;
      Team::set_bits(scratch_.allowed[id >> 5], bit_of(id));
      Team::set_bits(scratch_.stale[id / kTileSize], 1);
    });
  }

  // Puts a dense row in place of the caller's and of all edits.
  SAMEDRAW_TEAM void replace(const float* values) {
    SAMEDRAW_CHECK(scratch_.edited != nullptr, "an edit has its scratch memory");
    row_ = {values, DType::float32, row_.size, scratch_.tile_max};
    may_be_stale_ = true;
    team_.for_each(row_.tiles(), [&](int tile) { scratch_.stale[tile] = 1; });
  }

  // The row with its tile maxima right, after the last edit.
  SAMEDRAW_TEAM const Row& finish() {
    if (may_be_stale_) team_.refresh(row_, scratch_.stale, scratch_.tile_max);
    return row_;
  }

  // The same where more edits may follow.
  SAMEDRAW_TEAM const Row& refresh_maxima() {
    finish();
    if (may_be_stale_)
      team_.for_each(row_.tiles(), [stale = scratch_.stale](int tile) { stale[tile] = 0; });
    may_be_stale_ = false;
    return row_;
  }

 private:
  [[nodiscard]] SAMEDRAW_TEAM bool is_open() const { return row_.tile_max == scratch_.tile_max; }

  SAMEDRAW_TEAM void open() {
    SAMEDRAW_CHECK(scratch_.allowed != nullptr, "an edit has its scratch memory");
    if (is_open()) return;
    const float* from = masked_tile_max_ != nullptr ? masked_tile_max_ : row_.tile_max;
    team_.for_each_read(
        row_.tiles(), [=](int tile) { return from[tile]; },
        [to = scratch_.tile_max, stale = scratch_.stale](int tile, float highest) {
          to[tile] = highest;
          stale[tile] = 0;
        });
    row_.tile_max = scratch_.tile_max;
  }

  SAMEDRAW_TEAM void open_for_edits() {
    open();
    may_be_stale_ = true;
  }

  SAMEDRAW_TEAM void fill(std::uint32_t* bitmap, std::uint32_t word) {
    struct alignas(4 * kTileWords) [[gnu::may_alias]] TileBits {
      std::array<std::uint32_t, kTileWords> words;
    };
    team_.for_each(row_.tiles(), [=](int tile) {
      reinterpret_cast<TileBits*>(bitmap)[tile] = {word, word, word, word};
    });
  }

  template <class F>
  SAMEDRAW_TEAM void copy_words(F word, std::uint32_t* bitmap) {
    team_.for_each_read(words_for(row_.size), word,
                        [=](int w, std::uint32_t bits) { bitmap[w] = bits; });
  }

  [[nodiscard]] SAMEDRAW_TEAM bool is_changed(int id) const {
    return (Team::load(scratch_.touched[id >> 5]) & bit_of(id)) != 0;
  }

  SAMEDRAW_TEAM void write(int id, float old, float edited) const {
    const float x = clean(edited);
    store(id, x, greater(old, x));
  }

  // `highest` is the larger of the token's old logit and `x`.
  SAMEDRAW_TEAM void store(int id, float x, float highest) const {
    SAMEDRAW_CHECK(id >= 0 && id < row_.size, "a changed token is inside its row");
    scratch_.edited[id] = x;
    Team::set_bits(scratch_.touched[id >> 5], bit_of(id));
    flag_if_stale(id, highest);
  }

  // `change_each` with separate loops to read, edit and store, so that the edit can use vectors.
  template <class Id, class Detail, class F>
  SAMEDRAW_TEAM void change_in_blocks(int n, bool first, Id id, Detail detail, F edit) const {
    constexpr int kBlock = 128;
    const Overlay self = *this;  // a copy, which no store can change
    std::array<float, kBlock> old;
    std::array<float, kBlock> edited;
    std::array<float, kBlock> highest;
    std::array<decltype(detail(0)), kBlock> details;
    for (int begin = 0; begin < n; begin += kBlock) {
      const int size = lesser(n - begin, kBlock);
      for (int i = 0; i < size; ++i) old[i] = self.row_.stored(id(begin + i));
      for (int i = 0; i < size; ++i) details[i] = detail(begin + i);
      for (int i = 0; i < size && !first; ++i) {
        if (self.is_changed(id(begin + i))) old[i] = self.scratch_.edited[id(begin + i)];
      }
      for (int i = 0; i < size; ++i) {
        const float x = clean_by_bits(old[i]);
        edited[i] = clean_by_bits(edit(id(begin + i), x, details[i]));
        highest[i] = greater(x, edited[i]);
      }
      for (int i = 0; i < size; ++i) self.store(id(begin + i), edited[i], highest[i]);
    }
  }

  // The inner loop has no branch, so that the compiler can use vectors.
  template <class F, class Stored>
  SAMEDRAW_TEAM void change_words(F edit, Stored stored) {
    team_.for_each(words_for(row_.size), [=, scratch = scratch_, size = row_.size](int w) {
      const std::uint32_t flagged = scratch.allowed[w];
      if (flagged == 0) return;
      const std::uint32_t touched = scratch.touched[w];
      float* edited = scratch.edited + 32 * w;
      const auto change = [=](int bit) {
        const float old =
            choose_by(touched >> bit & 1, edited[bit], clean_by_bits(stored(32 * w + bit)));
        edited[bit] = choose_by(flagged >> bit & 1, clean_by_bits(edit(old)), old);
      };
      if (Team::kSpecialisedEdits && 32 * w + 32 <= size) {
        for (int bit = 0; bit < 32; ++bit) change(bit);
      } else {
        SAMEDRAW_NO_UNROLL
        for (int bit = 0; bit < lesser(32, size - 32 * w); ++bit) change(bit);
      }
      scratch.touched[w] = touched | flagged;
      Team::set_bits(scratch.stale[w / kTileWords], 1);
    });
  }

  SAMEDRAW_INLINE static float clean_by_bits(float x) {
    return choose_by(x > -kInfinity ? 1 : 0, x + 0.0F, -kInfinity);
  }

  // The words of a bitmap over the row, from those of one over the vocabulary.
  template <class F>
  SAMEDRAW_TEAM auto own_words(F word) const {
    if constexpr (kHasShards<Team>) {
      return [=, first = team_.first_id(), size = row_.size](int w) {
        const int last = (first + size - 1) / 32;
        const std::uint64_t pair =
            std::uint64_t{word(lesser(first / 32 + w + 1, last))} << 32 | word(first / 32 + w);
        return static_cast<std::uint32_t>(pair >> first % 32);
      };
    } else {
      return word;
    }
  }

  template <class F>
  SAMEDRAW_TEAM void clear_bits(F word) {
    allow_bans();
    std::uint32_t* allowed = scratch_.allowed;
    copy_words([=, own = own_words(word)](int w) { return allowed[w] & own(w); }, allowed);
  }

  // Flags each partly banned tile for a rescan. A wholly banned one needs none: its maximum is
  // -inf.
  SAMEDRAW_TEAM void flag_masked_tiles() {
    struct Bits {
      std::uint32_t any;
      std::uint32_t all;
    };
    const auto read = [allowed = scratch_.allowed](int tile) {
      Bits bits{0, ~0U};
      for (int w = tile * kTileWords; w < (tile + 1) * kTileWords; ++w)
        bits = {bits.any | allowed[w], bits.all & allowed[w]};
      return bits;
    };
    team_.for_each_read(
        row_.tiles(), read,
        [stale = scratch_.stale, tile_max = scratch_.tile_max](int tile, Bits bits) {
          stale[tile] = bits.any == 0 ? 0 : stale[tile] | ~bits.all;
          tile_max[tile] = bits.any == 0 ? -kInfinity : tile_max[tile];
        });
  }

  // Flags a tile for a rescan if `x`, a token's old or new logit, reaches its maximum. No other
  // edit can move that maximum.
  SAMEDRAW_TEAM void flag_if_stale(int id, float x) const {
    const auto tile = static_cast<unsigned>(id) / kTileSize;
    if (x >= scratch_.tile_max[tile]) Team::set_bits(scratch_.stale[tile], 1);
  }

  Team& team_;
  Scratch scratch_;
  Row row_;
  const float* masked_tile_max_;
  bool has_prompt_penalty_;
  bool may_be_stale_ = false;
};

}  // namespace samedraw
