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

// In repetitive text nearly every echo is followed by the same token as the longest one is. That
// token is handled once, and a branch-free test passes over its other places.
template <class Team>
class EchoScan {
 public:
  SAMEDRAW_TEAM EchoScan(Team& team, const Echoes& echoes)
      : team_(team),
        echoes_(echoes),
        length_(team.max(echoes.count, -1, [echoes](int i) { return echoes.length(i); })) {
    if (!found()) return;
    const int place = team.max(echoes.count, -1, [echoes, length = length_](int i) {
      return echoes.length(i) == length ? i : -1;
    });
    token_ = echoes.next_token(place);
  }

  [[nodiscard]] SAMEDRAW_TEAM bool found() const { return length_ >= echoes_.shortest; }
  // Of the longest echo. The token is -1 for a placeholder.
  [[nodiscard]] SAMEDRAW_TEAM int token() const { return token_; }
  [[nodiscard]] SAMEDRAW_TEAM int length() const { return length_; }

  // Calls action(token, length) for each echo that another token follows.
  template <class F>
  SAMEDRAW_TEAM void for_others(F action) const {
    team_.for_each_where(
        echoes_.count,
        [echoes = echoes_, token = token_](int i) {
          const int next = echoes.next_token(i);
          return static_cast<int>(echoes.length(i) >= echoes.shortest) &
                 static_cast<int>(next != token) & static_cast<int>(next >= 0);
        },
        [&](int i) { action(echoes_.next_token(i), echoes_.length(i)); });
  }

 private:
  Team& team_;
  Echoes echoes_;
  int length_;
  int token_ = -1;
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
    if (token < 0 || sorted_contains(dry.breakers, token)) return;
    const int exponent = lesser(length - dry.allowed_length, dry.max_exponent);
    const float loss = saturate(dry.multiplier * power(dry.base, exponent));
    overlay.change(token, [=](float x) { return x - loss; });
  };
  team.once([&] { penalise(scan.token(), scan.length()); });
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
    if (token >= 0 && !sorted_contains(ngram.exempt, token)) overlay.ban(token);
  };
  team.once([&] { ban(scan.token(), 0); });
  scan.for_others(ban);
}

}  // namespace samedraw
