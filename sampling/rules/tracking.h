// What is kept up to date with a history, so that no step has to read all of it: the penalties'
// counts and the suffix matches. Each is updated for one token, or rebuilt in linear time.
#pragma once

#include "sampling/jobs/slot.h"
#include "sampling/row/order.h"

namespace samedraw {

// The first position that the penalties count, in a history of `length` tokens.
SAMEDRAW_INLINE int first_counted(const Slot& slot, int length) {
  const int window = slot.penalties.window;
  return window > 0 ? greater(length - window, 0) : slot.prompt_length;
}

// Adds `change` occurrences of a token, and returns the new number of counted tokens. A linear
// search needs no index, and costs less than the pass that the penalties make over these arrays
// anyway.
template <class Team>
SAMEDRAW_TEAM int count_token(Team& team, const History& history, int size, int token, int change) {
  if (token < 0) return size;
  std::int32_t* ids = history.counted_ids;
  std::int32_t* counts = history.counts;
  const int found = team.max(size, -1, [=](int i) { return ids[i] == token ? i : -1; });
  SAMEDRAW_CHECK(found >= 0 || change > 0, "only a counted token leaves the window");
  const int index = found < 0 ? size : found;
  const int updated = (found < 0 ? 0 : counts[found]) + change;
  team.once([&] {
    ids[index] = updated == 0 ? ids[size - 1] : token;
    counts[index] = updated == 0 ? counts[size - 1] : updated;
  });
  return size + static_cast<int>(found < 0) - static_cast<int>(updated == 0);
}

// Counts a history of `length` tokens anew, and returns how many are distinct. On the CPU they end
// up in the order of their ids, so that a step reads the logits in order.
template <class Team>
SAMEDRAW_TEAM int recount(Team& team, const Slot& slot, int length, Histogram histogram) {
  const History history = slot.history;
  const int first = first_counted(slot, length);
  std::uint32_t* bins = histogram.bins;
  std::uint32_t& distinct = bins[histogram.vocab_size];
  team.for_each(histogram.vocab_size + 1, [=](int id) { bins[id] = 0; });
  team.for_each(length - first, [=](int i) {
    const int token = history.tokens[first + i];
    if (token >= 0) Team::add(bins[token], 1);
  });
  team.for_each_where(
      histogram.vocab_size, [=](int id) { return bins[id] != 0; },
      [&](int id) {
        const std::uint32_t index = Team::add(distinct, 1);
        history.counted_ids[index] = id;
        history.counts[index] = static_cast<std::int32_t>(bins[id]);
      });
  return static_cast<int>(distinct);
}

// The farthest distance at which a rule looks for a suffix match.
SAMEDRAW_INLINE int match_window(const Slot& slot) {
  return greater(greater(slot.dry.window, slot.stopping.max_pattern_size),
                 slot.ngram.size > 0 ? slot.ngram.window : 0);
}

// The match at distance i + 1, once `token` follows a history of `length` tokens.
SAMEDRAW_INLINE int match_after(const History& history, int length, int token, int i) {
  return (history.matches[i] + 1) & -static_cast<int>(history.tokens[length - 1 - i] == token);
}

// Updates the matches at distances up to `window` for the token that follows `length` others.
template <class Team>
SAMEDRAW_TEAM void extend_matches(Team& team, History history, int length, int token, int window) {
  team.for_each(lesser(length, window),
                [=](int i) { history.matches[i] = match_after(history, length, token, i); });
  if (length < window) team.once([&] { history.matches[length] = 0; });
}

// Calls `found(j, n)` for each j from `first` to `end`, where the text from j on matches n tokens
// of a pattern. `same(i, j)` compares the pattern's token i with the text's token j. `own[d - 1]`
// is the pattern's match with itself at d, which is read only for d <= j - `first`.
template <class Same, class Found>
SAMEDRAW_INLINE void z_algorithm(int first, int end, const std::int32_t* own, Same same,
                                 Found found) {
  int from = 0;
  int reach = 0;
  for (int j = first; j < end; ++j) {
    int n = j < reach ? lesser(reach - j, own[j - from - 1]) : 0;
    while (same(n, j + n)) ++n;
    found(j, n);
    if (j + n > reach) {
      from = j;
      reach = j + n;
    }
  }
}

// Finds the suffix matches anew with the Z algorithm on the reversed history, which is linear
// however repetitive that is. It reads only as far back as some rule looks, and cuts longer matches
// there.
template <class Team>
SAMEDRAW_TEAM void find_matches(Team& team, const Slot& slot, int length) {
  if (slot.history.matches == nullptr) return;
  const Stopping& stop = slot.stopping;
  const int window = lesser(match_window(slot), length);
  const auto repeats = static_cast<std::int64_t>(stop.max_pattern_size) * stop.min_count;
  const int seen = greater(window, static_cast<int>(lesser<std::int64_t>(repeats, length)));
  team.once([&] {
    std::int32_t* matches = slot.history.matches;
    const auto back = [last = slot.history.tokens + length - 1](int i) { return last[-i]; };
    const auto same = [&](int i, int j) { return j < seen && back(i) >= 0 && back(i) == back(j); };
    z_algorithm(1, window + 1, matches, same, [&](int d, int n) { matches[d - 1] = n; });
  });
}

// The first length in (`from`, `to`] at which the output ends in a repeated pattern, or 0. It takes
// n log n steps, and overwrites the suffix matches.
//
// A pattern repeats where enough tokens in a row equal those one pattern earlier. For sizes within
// a factor of two, every such run holds one of a few evenly spaced anchors, so it is enough to
// match all those sizes backward and forward from each anchor (as Main and Lorentz do).
// One thread runs this. `Team` keeps each instruction set's copy of its lambdas apart.
template <class Team>
SAMEDRAW_TEAM int first_repeat(const Slot& slot, int from, int to) {
  const Stopping& stop = slot.stopping;
  const std::int32_t* tokens = slot.history.tokens;
  std::int32_t* matches = slot.history.matches;
  const int copies = stop.min_count - 1;
  const int longest = lesser(stop.max_pattern_size, (to - slot.prompt_length) / stop.min_count);
  const auto is_output = [&](int at) { return at >= slot.prompt_length && at < to; };
  int first = to + 1;
  for (int least = stop.min_pattern_size; least <= longest; least *= 2) {
    const int most = lesser(2 * least - 1, longest);
    const int sizes = most - least + 1;
    // Matches the tokens from `pattern` on with those from each of `sizes` places that start at
    // `text`, all in the direction of `step`. It uses fewer than `sizes` of the suffix matches.
    const auto match = [&](int pattern, int text, int step, auto found) {
      const auto against = [&](int start) {
        return [&, start](int i, int j) {
          const int one = pattern + step * i;
          const int other = start + step * j;
          return i < most * copies && is_output(one) && is_output(other) &&
                 tokens[one] == tokens[other];
        };
      };
      z_algorithm(1, sizes, matches, against(pattern), [&](int d, int n) { matches[d - 1] = n; });
      z_algorithm(0, sizes, matches, against(text), found);
    };
    for (int anchor = from; anchor < first - 1; anchor += least * copies) {
      match(anchor - 1, anchor - 1 - least, -1, [&](int j, int n) { matches[least + j - 1] = n; });
      match(anchor, anchor - most, 1, [&](int j, int ahead) {
        const int size = most - j;
        const int length = greater(anchor - matches[size - 1] + size * copies, from + 1);
        if (length <= anchor + ahead) first = lesser(first, length);
      });
    }
  }
  return first <= to ? first : 0;
}

}  // namespace samedraw
