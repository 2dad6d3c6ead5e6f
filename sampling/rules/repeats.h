// DRY and n-gram bans: edits for tokens that would continue an earlier stretch of the history.
#pragma once

#include "samedraw/limits.h"
#include "sampling/row/arithmetic.h"
#include "sampling/row/overlay.h"
#include "sampling/rules/history.h"

namespace samedraw {

// A view of `History::matches`. Index i stands for the position i + 1 tokens before the end: its
// match is how many of the tokens before that position equal the history's last ones.
struct SuffixMatches {
  const std::int32_t* last;  // the history's last token
  const std::int32_t* matches;
  int count;
  int window;    // matches are cut to stay inside this many tokens
  int shortest;  // shorter ones are ignored
  int longest;   // longer ones are cut

  [[nodiscard]] SAMEDRAW_INLINE bool is_long_enough(int i) const { return matches[i] >= shortest; }
  [[nodiscard]] SAMEDRAW_INLINE int next_token(int i) const { return last[-i]; }
  [[nodiscard]] SAMEDRAW_INLINE int length(int i) const {
    return lesser(lesser(matches[i], window - 1 - i), longest);
  }
};

// Visits the matches that are long enough, with the token that followed each. Repetitive text has
// thousands of matches but few distinct next tokens. So when matches are many, up to three tokens
// with the longest ones, the "leaders", are found by max-reductions and visited once each.
template <class Team>
class MatchScan {
 public:
  SAMEDRAW_TEAM MatchScan(Team& team, const SuffixMatches& places) : team_(team), places_(places) {
    const std::uint64_t matched =
        team.sum(places.count, [places](int i) { return places.is_long_enough(i); });
    if (matched == 0 || places.longest < places.shortest) places_.count = 0;
    if (matched > kFew) {
      while (places_.count > 0 && num_leaders_ < kLeaders) find_leader();
    }
  }

  [[nodiscard]] SAMEDRAW_TEAM bool found() const { return num_leaders_ > 0 || places_.count > 0; }

  // Calls action(token, length of its longest match) for each leader.
  template <class F>
  SAMEDRAW_TEAM void for_leaders(F action) const {
    team_.for_each(num_leaders_, [&](int n) { action(leaders_[n], lengths_[n]); });
  }

  // Calls action(token, length) for each match whose next token is not a leader.
  template <class F>
  SAMEDRAW_TEAM void for_others(F action) const {
    const auto excess = [places = places_, leaders = leaders_](int i) {
      return excess_of(places, leaders, i);
    };
    const auto visit = [&](int i) {
      if (excess(i) >= 0) action(places_.next_token(i), places_.length(i));
    };
    if (num_leaders_ == 0) {
      team_.for_each_where(
          places_.count, [places = places_](int i) { return places.is_long_enough(i); }, visit);
    } else {
      team_.for_each_where(places_.count, [=](int i) { return excess(i) >= 0; }, visit);
    }
  }

 private:
  static constexpr int kFew = 512;
  static constexpr int kLeaders = 3;
  static constexpr int kIdBits = 22;
  static constexpr int kMostExcess = (1 << (31 - kIdBits)) - 1;
  static_assert(kMaxVocabSize <= 1 << kIdBits);
  using Leaders = std::array<int, kLeaders>;

  // How much longer than `shortest` match i is. Negative if it is too short, or if its next token
  // is a leader or a placeholder (-1). It has no branch, so that loops over it use vectors.
  SAMEDRAW_INLINE static int excess_of(const SuffixMatches& places, const Leaders& leaders, int i) {
    const int next = places.next_token(i);
    int out = next >> 31;
    for (const int leader : leaders) out |= -static_cast<int>(next == leader);
    return (places.length(i) - places.shortest) | out;
  }

  SAMEDRAW_TEAM void find_leader() {
    // The maximum is of a key that orders by the excess, and then by the token.
    const int best = team_.max(places_.count, -1, [places = places_, leaders = leaders_](int i) {
      const int excess = greater(lesser(excess_of(places, leaders, i), kMostExcess), -1);
      return excess * (1 << kIdBits) | places.next_token(i);
    });
    if (best < 0) {
      places_.count = 0;
      return;
    }
    const int token = best & ((1 << kIdBits) - 1);
    int length = places_.shortest + (best >> kIdBits);
    if (best >> kIdBits == kMostExcess) {
      length = team_.max(places_.count, 0, [places = places_, token](int i) {
        return places.length(i) & -static_cast<int>(places.next_token(i) == token);
      });
    }
    leaders_[num_leaders_] = token;
    lengths_[num_leaders_++] = length;
  }

  Team& team_;
  SuffixMatches places_;
  int num_leaders_ = 0;
  Leaders leaders_ = {-1, -1, -1};
  Leaders lengths_ = {};
};

// Whether a window has so many tokens that a pass over a bitmap costs less than an edit for each.
template <class Team>
SAMEDRAW_TEAM bool is_dense(int window, const Overlay<Team>& overlay) {
  return !kHasShards<Team> && window > overlay.row().tiles();
}

// Calls penalise(token, length of its longest match) once for each token that follows a match.
template <class Team, class F>
SAMEDRAW_TEAM void for_each_follower(Team& team, const MatchScan<Team>& scan, F penalise) {
  scan.for_leaders(penalise);
  // A token may follow many matches, and must be penalised once, for the longest. The first pass
  // clears its cell, and the second takes an atomic maximum of 1 + length. In the third, only one
  // thread's exchange finds the cell not 0, and that thread applies the penalty.
  std::uint32_t* cells = team.scratch().match_lengths;
  SAMEDRAW_CHECK(cells != nullptr, "DRY has its scratch memory");
  scan.for_others([=](int token, int) { Team::store(cells[token], 0); });
  scan.for_others([=](int token, int length) { Team::raise(cells[token], length + 1); });
  scan.for_others([&](int token, int) {
    const auto cell = static_cast<int>(Team::exchange(cells[token], 0));
    if (cell != 0) penalise(token, cell - 1);
  });
}

template <class Team>
SAMEDRAW_TEAM void apply_dry(Team& team, const Slot& slot, const SlotState& state,
                             Overlay<Team>& overlay) {
  const Dry& dry = slot.dry;
  const int window = lesser(dry.window, state.length);
  if (window <= greater(dry.allowed_length, 1)) return;
  const std::int32_t* last = slot.history.tokens + state.length - 1;
  // With an allowed length of 0, DRY penalises every token of the window. Most get only the base
  // penalty, for a match of length 0, so they are collected in a bitmap and changed together at the
  // end.
  std::uint32_t* unmatched = nullptr;
  if (dry.allowed_length == 0 && is_dense(window, overlay)) {
    unmatched = overlay.new_bitmap();
    team.for_each(window - 1, [=](int i) {
      if (last[-i] >= 0) Team::set_bits(unmatched[last[-i] >> 5], bit_of(last[-i]));
    });
  }
  const auto spare = [=](int token) { Team::clear_bits(unmatched[token >> 5], bit_of(token)); };

  // The penalty saturates at this length.
  const int longest = dry.allowed_length + lesser(dry.max_exponent, window);
  const int shortest = unmatched != nullptr ? 1 : dry.allowed_length;
  const MatchScan scan(team, SuffixMatches{last, slot.history.matches, window - 1, window, shortest,
                                           lesser(longest, state.length - state.dry_since)});
  if (scan.found()) {
    overlay.allow_changes();
    for_each_follower(team, scan, [&](int token, int length) {
      if (sorted_contains(dry.breakers, token)) return;
      if (unmatched != nullptr) spare(token);
      const float loss = saturate(dry.multiplier * power(dry.base, length - dry.allowed_length));
      overlay.change(token, [=](float x) { return x - loss; });
    });
  }
  if (unmatched == nullptr) return;
  team.for_each(size_of(dry.breakers), [&](int i) { spare(dry.breakers[i]); });
  overlay.change_flagged([loss = dry.multiplier](float x) { return x - loss; });
}

template <class Team>
SAMEDRAW_TEAM void ban_ngrams(Team& team, const Slot& slot, const SlotState& state,
                              Overlay<Team>& overlay) {
  const NgramBan& ngram = slot.ngram;
  const int window = lesser(ngram.window, state.length);
  if (window < ngram.size) return;
  const std::int32_t* last = slot.history.tokens + state.length - 1;
  if (ngram.size == 1 && is_dense(window, overlay)) {
    return overlay.ban_each(window, [last, exempt = ngram.exempt](int i) {
      return sorted_contains(exempt, last[-i]) ? -1 : last[-i];
    });
  }
  const MatchScan scan(team, SuffixMatches{last, slot.history.matches, window, window,
                                           ngram.size - 1, ngram.size - 1});
  if (!scan.found()) return;
  overlay.allow_bans();
  const auto ban = [&](int token, int /*length*/) {
    if (!sorted_contains(ngram.exempt, token)) overlay.ban(token);
  };
  scan.for_leaders(ban);
  scan.for_others(ban);
}

}  // namespace samedraw
