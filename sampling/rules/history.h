// A request's history: taking tokens into it, rolling them back, and deciding when it ends.
#pragma once

#include "sampling/rules/tracking.h"

namespace samedraw {

SAMEDRAW_INLINE bool sorted_contains(IdSpan ids, int id) {
  std::size_t lo = 0;
  std::size_t hi = ids.size();
  while (lo < hi) {
    const std::size_t middle = (lo + hi) / 2;
    if (ids[middle] < id) {
      lo = middle + 1;
    } else {
      hi = middle;
    }
  }
  return lo < ids.size() && ids[lo] == id;
}

// Whether tokens[begin .. end) ends with the `size` ids at `suffix`.
SAMEDRAW_INLINE bool ends_with(const std::int32_t* tokens, int begin, int end,
                               const std::int32_t* suffix, int size) {
  if (end - begin < size) return false;
  for (int i = 1; i <= size; ++i) {
    if (tokens[end - i] != suffix[size - i]) return false;
  }
  return true;
}

// A slot and a team's own copy of its state, which the caller writes back to commit.
template <class Team>
class Request {
 public:
  SAMEDRAW_TEAM Request(Team& team, const Slot& slot, const SlotState& state)
      : team_(team), slot_(slot), state_(state) {}

  [[nodiscard]] SAMEDRAW_TEAM const Slot& slot() const { return slot_; }
  [[nodiscard]] SAMEDRAW_TEAM const SlotState& state() const { return state_; }
  [[nodiscard]] SAMEDRAW_TEAM bool finished() const { return state_.finish != FinishReason::none; }

  SAMEDRAW_TEAM void fail(Fault fault) {
    state_.finish = FinishReason::error;
    state_.fault = fault;
  }

  // Whether the request can take another token. An unfinished one with a full history fails here.
  SAMEDRAW_TEAM bool check_open() {
    if (!finished() && state_.length >= slot_.history.capacity) {
      fail(state_.length >= slot_.most_tokens ? slot_.when_full : Fault::not_prepared);
    }
    return !finished();
  }

  // Writes `token` just past the history, and to `copy` if that is not null, and decides whether it
  // ends the request.
  SAMEDRAW_TEAM void write_next(int token, std::int32_t* copy = nullptr) {
    SAMEDRAW_CHECK(state_.length < slot_.history.capacity, "check_open comes before a token");
    team_.once([&] {
      slot_.history.tokens[state_.length] = token;
      if (copy != nullptr) *copy = token;
    });
    state_.finish = finish_at(token, true);
  }

  // Adds the token that `write_next` wrote to the history.
  SAMEDRAW_TEAM void accept(int token) {
    SAMEDRAW_CHECK(slot_.history.tokens[state_.length] == token,
                   "a token is written before it is accepted");
    ++state_.length;
    if (slot_.has(Stage::penalties) || slot_.history.matches != nullptr ||
        !slot_.thinking.start.empty())
      state_ = after_tracking(*this, token);
    if (token == slot_.filters.top_p_reset_id) state_.decay_since = state_.length;
  }

  // A cheaper `write_next` and `accept` for a long run of tokens. `end_bulk` must follow the last.
  SAMEDRAW_TEAM void add_in_bulk(int token) {
    SAMEDRAW_CHECK(state_.length < slot_.history.capacity, "check_open comes before a token");
    team_.once([&] { slot_.history.tokens[state_.length] = token; });
    state_.finish = stop_at(token, ++state_.length);
  }

  // Ends the request at the first repetition among the tokens that followed `from`, and rebuilds.
  SAMEDRAW_TEAM void end_bulk(int from, Histogram histogram) {
    // A stop token or the length limit takes precedence over a repetition that ends with it.
    const bool stopped = finished() && state_.finish != FinishReason::error;
    const int to = state_.length - static_cast<int>(stopped);
    if (slot_.stopping.on && slot_.stopping.max_pattern_size != 0 && from < to) {
      const int length =
          team_.max(1, 0, [&](int /*i*/) { return first_repeat<Team>(slot_, from, to); });
      if (length > 0) {
        state_.length = length;
        state_.finish = FinishReason::repetition;
        state_.fault = Fault::none;
      }
    }
    rebuild(histogram);
  }

  // Derives everything but the finish reason from the tokens.
  SAMEDRAW_TEAM void rebuild(Histogram histogram) {
    if (slot_.has(Stage::penalties))
      state_.num_counted = recount(team_, slot_, state_.length, histogram);
    rebuild_markers();
  }

  // The same but for the penalties' counts.
  SAMEDRAW_TEAM void rebuild_markers() {
    find_matches(team_, slot_, state_.length);
    find_decay_start();
    find_breaker();
    find_thinking();
  }

  // Puts the length, penalty counts and suffix matches back as they were at `length` tokens. The
  // marker positions and the finish reason are left to the caller.
  SAMEDRAW_TEAM void undo_to(int length) {
    while (state_.length > length) count_window(--state_.length, -1);
    find_matches(team_, slot_, length);
  }

  // Rolls back to a history of at most `length` tokens, as if the request were added with it. With
  // a histogram it rebuilds, and otherwise undoes each token.
  SAMEDRAW_TEAM void truncate(int length, Histogram histogram) {
    SAMEDRAW_CHECK(length >= slot_.prompt_length, "the prompt is never truncated");
    if (length < state_.length && histogram.bins != nullptr) {
      state_.length = length;
      rebuild(histogram);
    } else if (length < state_.length) {
      // A search for an earlier marker is needed only if the latest one is among the tokens undone.
      const bool was_closed = state_.thinking_since < 0 && !slot_.thinking.end.empty() &&
                              last_marker(slot_.thinking.end, 0, length) > length;
      undo_to(length);
      if (state_.decay_since > length) find_decay_start();
      if (state_.dry_since > length) find_breaker();
      if (state_.thinking_since > length || was_closed) find_thinking();
    }
    update_finish_reason();
  }

  SAMEDRAW_TEAM void update_finish_reason() {
    state_.finish =
        finish_at(state_.length > 0 ? slot_.history.tokens[state_.length - 1] : -1, false);
    state_.fault = Fault::none;
  }

 private:
  // Brings the counts, matches and markers up to date with the history's last token. Few requests
  // have them, so a kernel keeps this out of line.
  SAMEDRAW_TEAM_OUTLINE static SlotState after_tracking(Request self, int token) {
    const Slot& slot = self.slot_;
    SlotState& state = self.state_;
    const int end = state.length - 1;
    self.count_window(end, 1);
    if (slot.history.matches != nullptr) {
      extend_matches(self.team_, slot.history, end, token, match_window(slot));
      if (sorted_contains(slot.dry.breakers, token)) state.dry_since = state.length;
    }
    if (!slot.thinking.start.empty()) {
      if (self.marker_at(slot.thinking.start, 0, state.length)) {
        state.thinking_since = state.length;
      } else if (self.marker_at(slot.thinking.end, greater(state.thinking_since, 0),
                                state.length)) {
        state.thinking_since = -1;
      }
    }
    return state;
  }

  [[nodiscard]] SAMEDRAW_TEAM bool marker_at(IdSpan marker, int begin, int end) const {
    return ends_with(slot_.history.tokens, begin, end, marker.data(), size_of(marker));
  }

  // The greatest length above `least` that passes `test`, or else `least`. This is an exponential
  // search back from the end, so its cost is about the distance to what it finds.
  template <class F>
  SAMEDRAW_TEAM int last_length(int least, F test) {
    SAMEDRAW_NO_UNROLL
    for (int end = state_.length, count = 256; end > least; end -= count, count *= 2) {
      const int found = team_.max(lesser(count, end - least), least,
                                  [&](int i) { return test(end - i) ? end - i : least; });
      if (found > least) return found;
    }
    return least;
  }

  // `last_length` at which the history ends in `marker`, whose first token is at `begin` or later.
  SAMEDRAW_TEAM int last_marker(IdSpan marker, int begin, int least) {
    return last_length(least, [&](int length) { return marker_at(marker, begin, length); });
  }

  SAMEDRAW_TEAM void find_decay_start() {
    const int id = slot_.filters.top_p_reset_id;
    const auto resets = [id, tokens = slot_.history.tokens](int n) { return tokens[n - 1] == id; };
    state_.decay_since = id < 0 ? slot_.prompt_length : last_length(slot_.prompt_length, resets);
  }

  SAMEDRAW_TEAM void find_breaker() {
    const IdSpan breakers = slot_.dry.breakers;
    const auto breaks = [&](int n) {
      return sorted_contains(breakers, slot_.history.tokens[n - 1]);
    };
    state_.dry_since = breakers.empty() ? 0 : last_length(0, breaks);
  }

  SAMEDRAW_TEAM void find_thinking() {
    const Thinking& thinking = slot_.thinking;
    const int opened = thinking.start.empty() ? 0 : last_marker(thinking.start, 0, 0);
    const bool open = opened > 0 && last_marker(thinking.end, opened, opened) == opened;
    state_.thinking_since = open ? opened : -1;
  }

  // What ends a history of `length` tokens whose last is `last`, apart from a repetition.
  [[nodiscard]] SAMEDRAW_TEAM FinishReason stop_at(int last, int length) const {
    const Stopping& stop = slot_.stopping;
    if (!stop.on) return FinishReason::none;
    if (length > slot_.prompt_length && sorted_contains(stop.ids.first(stop.num_stop_ids), last))
      return FinishReason::stop;
    return length >= stop.max_length ? FinishReason::length : FinishReason::none;
  }

  // `last` is the history's last token, or with `pending`, the one that is about to follow it.
  SAMEDRAW_TEAM FinishReason finish_at(int last, bool pending) {
    const Stopping& stop = slot_.stopping;
    const int length = state_.length + static_cast<int>(pending);
    const FinishReason reason = stop_at(last, length);
    if (!stop.on || reason != FinishReason::none) return reason;
    const bool repeats =
        stop.max_pattern_size != 0 && ends_in_repeats(team_, slot_, length, pending ? last : -1);
    return repeats ? FinishReason::repetition : FinishReason::none;
  }

  // Whether the output ends in `min_count` copies of a pattern. For a pattern of some size that
  // holds if the suffix match at that distance is `min_count` - 1 patterns long. `length` counts
  // the `pending` token, unless that is -1.
  SAMEDRAW_TEAM_OUTLINE static bool ends_in_repeats(Team& team, const Slot& slot, int length,
                                                    int pending) {
    const Stopping& stop = slot.stopping;
    const int longest =
        lesser(stop.max_pattern_size, (length - slot.prompt_length) / stop.min_count);
    const int sizes = greater(longest - stop.min_pattern_size + 1, 0);
    return 0 != team.max(sizes, 0,
                         [=, history = slot.history, least = stop.min_pattern_size,
                          copies = stop.min_count - 1](int i) {
                           const int size = least + i;
                           const int match =
                               pending < 0 ? history.matches[size - 1]
                                           : match_after(history, length - 1, pending, size - 1);
                           return static_cast<int>(match >= size * copies);
                         });
  }

  // Moves the penalties' window over the token at `index` (change 1), or back (change -1).
  SAMEDRAW_TEAM void count_window(int index, int change) {
    if (!slot_.has(Stage::penalties)) return;
    const int window = slot_.penalties.window;
    const int moved = window > 0 && index >= window ? 2 : 1;
    SAMEDRAW_NO_UNROLL
    for (int i = 0; i < moved; ++i) {
      state_.num_counted =
          count_token(team_, slot_.history, state_.num_counted,
                      slot_.history.tokens[index - i * window], i == 0 ? change : -change);
    }
  }

  Team& team_;
  const Slot& slot_;
  SlotState state_;
};

}  // namespace samedraw
