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
    if (!finished() & (state_.length >= slot_.history.capacity)) {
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
    SAMEDRAW_CHECK(!Team::kTracksState || slot_.history.tokens[state_.length] == token,
                   "a token is written before it is accepted");
    ++state_.length;
    if constexpr (Team::kTracksState) {
      if (slot_.has_any(stages_with(kHasState))) state_ = after_tracking(*this, token);
    }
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
      const int length = team_.max(1, 0, [&](int /*i*/) { return first_final_repeat(from, to); });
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
    find_thinking();
    find_matches(team_, slot_, state_.length);
    find_decay_start();
    find_breaker();
  }

  // Puts the length, penalty counts and suffix matches back as they were at `length` tokens. The
  // marker positions and the finish reason are left to the caller.
  SAMEDRAW_TEAM void undo_to(int length) {
    uncount_to(length);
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
      uncount_to(length);
      if (state_.looped_at > length) state_.looped_at = 0;
      if (state_.thinking_since > length || was_closed) find_thinking();
      find_matches(team_, slot_, length);
      if (state_.decay_since > length) find_decay_start();
      if (state_.dry_since > length) find_breaker();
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
    if (slot.has(Stage::top_p_reset_id) && token == slot.top_p_reset_id)
      state.decay_since = state.length;
    if (slot.thinking.start.empty()) return state;
    const int since = thinking_at(slot, state.thinking_since, state.length);
    if (since != state.thinking_since) state.looped_at = 0;
    state.thinking_since = since;
    if (slot.thinking.ends_at_loop && since >= 0 && state.looped_at == 0 &&
        ends_in_repeats(self.team_, slot, state.length, -1))
      state.looped_at = state.length;
    return state;
  }

  SAMEDRAW_TEAM static bool marker_at(const Slot& slot, IdSpan marker, int begin, int end) {
    return ends_with(slot.history.tokens, begin, end, marker.data(), size_of(marker));
  }

  // `SlotState::thinking_since` at `length` tokens, from its value one token earlier.
  SAMEDRAW_TEAM static int thinking_at(const Slot& slot, int since, int length) {
    if (marker_at(slot, slot.thinking.start, 0, length)) return length;
    return marker_at(slot, slot.thinking.end, greater(since, 0), length) ? -1 : since;
  }

  // `first_repeat`, but for the repetitions that only close a think block. One thread runs this,
  // with the markers as they were at `from`.
  [[nodiscard]] SAMEDRAW_TEAM int first_final_repeat(int from, int to) const {
    const bool skips_blocks = slot_.thinking.ends_at_loop;
    int since = state_.thinking_since;
    SAMEDRAW_NO_UNROLL
    for (int end = skips_blocks ? from : to; end <= to; ++end) {
      if (end < to) since = thinking_at(slot_, since, end + 1);
      if (end < to && since < 0) continue;
      if (const int found = from < end ? first_repeat<Team>(slot_, from, end) : 0) return found;
      from = end + 1;
    }
    return 0;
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
    return last_length(least, [&](int length) { return marker_at(slot_, marker, begin, length); });
  }

  SAMEDRAW_TEAM void find_decay_start() {
    const int id = slot_.top_p_reset_id;
    const auto resets = [id, tokens = slot_.history.tokens](int n) { return tokens[n - 1] == id; };
    state_.decay_since = slot_.has(Stage::top_p_reset_id) ? last_length(slot_.prompt_length, resets)
                                                          : slot_.prompt_length;
  }

  SAMEDRAW_TEAM void find_breaker() {
    const IdSpan breakers = slot_.dry.breakers;
    const auto breaks = [&](int n) {
      return sorted_contains(breakers, slot_.history.tokens[n - 1]);
    };
    state_.dry_since = breakers.empty() ? 0 : last_length(0, breaks);
  }

  // It may overwrite the suffix matches.
  SAMEDRAW_TEAM void find_thinking() {
    const Thinking& thinking = slot_.thinking;
    const int opened = thinking.start.empty() ? 0 : last_marker(thinking.start, 0, 0);
    const bool open = opened > 0 && last_marker(thinking.end, opened, opened) == opened;
    state_.thinking_since = open ? opened : -1;
    state_.looped_at = 0;
    if (!open || !thinking.ends_at_loop) return;
    const int from = greater(opened - 1, slot_.prompt_length);
    state_.looped_at =
        team_.max(1, 0, [&](int /*i*/) { return first_repeat<Team>(slot_, from, state_.length); });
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
    if (!Team::kTracksState || !stop.on || reason != FinishReason::none ||
        stop.max_pattern_size == 0)
      return reason;
    return ends_by_repeats(team_, slot_, state_.thinking_since, length, pending ? last : -1)
               ? FinishReason::repetition
               : FinishReason::none;
  }

  // `ends_in_repeats`, unless a repetition there only closes a think block.
  SAMEDRAW_TEAM_OUTLINE static bool ends_by_repeats(Team& team, const Slot& slot,
                                                    int thinking_since, int length, int pending) {
    if (slot.thinking.ends_at_loop &&
        (pending < 0 ? thinking_since : thinking_at(slot, thinking_since, length)) >= 0)
      return false;
    return ends_in_repeats(team, slot, length, pending);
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

  SAMEDRAW_TEAM void uncount_to(int length) {
    while (state_.length > length) count_window(--state_.length, -1);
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
