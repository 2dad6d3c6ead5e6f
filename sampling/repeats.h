// DRY and n-gram bans: edits for tokens that would continue an earlier stretch of the history.
#pragma once

#include "sampling/arithmetic.h"
#include "sampling/history.h"
#include "sampling/overlay.h"

namespace samedraw {

// The earlier places that end like the history does. Place i lies i + 1 tokens back.
struct Echoes {
  const std::int32_t* last;  // the history's last token
  const std::int32_t* matches;
  int count;
  int window;    // matches are cut to stay inside this many tokens
  int shortest;  // shorter ones are ignored
  int longest;   // longer ones are cut

  [[nodiscard]] SAMEDRAW_INLINE int next_token(int i) const { return last[-i]; }
  [[nodiscard]] SAMEDRAW_INLINE int length(int i) const {
    return lesser(lesser(matches[i], window - 1 - i), longest);
  }
};

// In repetitive text most echoes are followed by one of very few tokens. The two with the longest
// echoes are found by reductions and handled once, and a branch-free test passes over their places.
template <class Team>
class EchoScan {
 public:
  SAMEDRAW_TEAM EchoScan(Team& team, const Echoes& echoes) : team_(team), echoes_(echoes) {
    for (int n = 0; n < kLeaders && echoes_.count > 0; ++n) {
      const int length =
          team.max(echoes_.count, -1, [rest = rest()](int i) { return rest.length(i); });
      if (length < echoes_.shortest) {
        echoes_.count = 0;
        return;
      }
      const int place = team.max(echoes_.count, -1, [rest = rest(), length](int i) {
        return rest.length(i) == length ? i : -1;
      });
      tokens_[n] = echoes_.next_token(place);
      lengths_[n] = length;
    }
  }

  [[nodiscard]] SAMEDRAW_TEAM bool found() const { return tokens_[0] >= 0; }

  // Calls action(token, length of its longest echo) for the leading tokens.
  template <class F>
  SAMEDRAW_TEAM void for_leaders(F action) const {
    team_.for_each(kLeaders, [&](int n) {
      if (tokens_[n] >= 0) action(tokens_[n], lengths_[n]);
    });
  }

  // Calls action(token, length) for each echo that another token follows.
  template <class F>
  SAMEDRAW_TEAM void for_others(F action) const {
    team_.for_each_where(
        echoes_.count, [rest = rest()](int i) { return rest.length(i) >= rest.echoes.shortest; },
        [&](int i) { action(echoes_.next_token(i), echoes_.length(i)); });
  }

 private:
  static constexpr int kLeaders = 2;

  struct Rest {
    Echoes echoes;
    int first;
    int second;

    // -1 where a leading token or a placeholder follows.
    [[nodiscard]] SAMEDRAW_INLINE int length(int i) const {
      const int next = echoes.next_token(i);
      return echoes.length(i) | -static_cast<int>(next == first) |
             -static_cast<int>(next == second) | next >> 31;
    }
  };

  [[nodiscard]] SAMEDRAW_TEAM Rest rest() const { return {echoes_, tokens_[0], tokens_[1]}; }

  Team& team_;
  Echoes echoes_;
  std::array<int, kLeaders> tokens_ = {-1, -1};
  std::array<int, kLeaders> lengths_ = {};
};

template <class Team>
SAMEDRAW_TEAM void apply_dry(Team& team, const Slot& slot, const SlotState& state,
                             Overlay<Team>& overlay) {
  const Dry& dry = slot.dry;
  const int window = lesser(dry.window, state.length);
  if (window < 2) return;
  const EchoScan scan(
      team, Echoes{slot.history.tokens + state.length - 1, slot.history.matches, window - 1, window,
                   dry.allowed_length, state.length - state.dry_since});
  if (!scan.found()) return;
  overlay.allow_changes();
  const auto penalise = [&](int token, int length) {
    if (sorted_contains(dry.breakers, token)) return;
    const int exponent = lesser(length - dry.allowed_length, dry.max_exponent);
    const float loss = saturate(dry.multiplier * power(dry.base, exponent));
    overlay.change(token, [=](float x) { return x - loss; });
  };
  scan.for_leaders(penalise);
  // A token's mark ends up as 1 more than its longest echo, and one of its places claims it.
  std::uint32_t* marks = team.scratch().marks;
  scan.for_others([=](int token, int) { Team::store(marks[token], 0); });
  scan.for_others([=](int token, int length) { Team::raise(marks[token], length + 1); });
  scan.for_others([&](int token, int) {
    const auto mark = static_cast<int>(Team::exchange(marks[token], 0));
    if (mark != 0) penalise(token, mark - 1);
  });
}

template <class Team>
SAMEDRAW_TEAM void ban_ngrams(Team& team, const Slot& slot, const SlotState& state,
                              Overlay<Team>& overlay) {
  const NgramBan& ngram = slot.ngram;
  const int window = lesser(ngram.window, state.length);
  if (window < ngram.size) return;
  const EchoScan scan(team, Echoes{slot.history.tokens + state.length - 1, slot.history.matches,
                                   window, window, ngram.size - 1, kUnbounded});
  if (!scan.found()) return;
  overlay.allow_bans();
  const auto ban = [&](int token, int /*length*/) {
    if (!sorted_contains(ngram.exempt, token)) overlay.ban(token);
  };
  scan.for_leaders(ban);
  scan.for_others(ban);
}

}  // namespace samedraw
