// A request as plain data, in memory that a backend owns. The host writes a `Slot` when it adds
// the request or grows its storage. Steps write only the `SlotState` and the history's arrays.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "samedraw/results.h"
#include "samedraw/watermark.h"
#include "sampling/jobs/stage_traits.h"

namespace samedraw {

using IdSpan = std::span<const std::int32_t>;

SAMEDRAW_INLINE int size_of(IdSpan ids) { return static_cast<int>(ids.size()); }

// A count or length that no history reaches.
inline constexpr int kUnbounded = INT32_MAX;

struct Filters {
  bool greedy;
  bool keep_ties;
  // The filters that are on, in order.
  std::uint8_t count;
  std::array<Stage, kNumFilters> order;
  float temperature;
  int top_k;
  StageSet stages;  // those in `order`
  double top_p_decay, top_p_min;
  double xtc_threshold;
  double dynatemp_range, dynatemp_exponent;
  // By filter, the number that the table of stages gives it.
  std::array<double, kNumFilters> values;

  [[nodiscard]] SAMEDRAW_INLINE bool has(Stage filter) const {
    return (stages & set_of(filter)) != 0;
  }
  [[nodiscard]] SAMEDRAW_INLINE double value(Stage filter) const {
    return values[static_cast<int>(filter) - kFirstFilter];
  }
};

struct Penalties {
  float repetition, frequency, presence;
  // With 0, the output's tokens are counted. Otherwise the last `window` are, prompt included.
  int window;
  // With no window, the prompt's tokens get the repetition penalty alone. This is their bitmap,
  // padded to whole tiles, or null if that would change nothing.
  const std::uint32_t* prompt;
};

struct Dry {
  int window;  // 0 is off
  int allowed_length, max_exponent;
  float multiplier, base;
  IdSpan breakers;  // sorted
};

struct NgramBan {
  int size;  // 0 is off
  int window;
  IdSpan exempt;  // sorted
};

// Edits that depend only on the history's length, and the lengths at which they apply.
struct PositionEdits {
  struct Forced {
    int length;  // -1 is never
    int token;
  };
  Forced first, last;
  int suppressed_at;
  IdSpan suppressed;
  int boosted_after;  // the length beyond which `Stopping::ids` grow likelier
  double boost;

  // The only token that may follow a history of `length` tokens, or -1.
  [[nodiscard]] SAMEDRAW_INLINE int forced_at(int length) const {
    return length == last.length ? last.token : length == first.length ? first.token : -1;
  }
};

struct Thinking {
  int budget;
  bool ends_at_loop;  // whether a repetition closes the block, and not the request
  IdSpan start;       // empty is off
  IdSpan end;
  IdSpan closing;  // ends with `end`
};

struct Stopping {
  bool on;
  int max_length;  // of the whole history
  int min_tokens;
  // Distinct ids that `min_tokens` masks. The first `num_stop_ids` are sorted, and also end the
  // request.
  IdSpan ids;
  int num_stop_ids;
  int min_pattern_size, max_pattern_size, min_count;
};

// A watermark's one or two keys, and what chooses between two.
struct WatermarkKeys {
  std::uint64_t first, second;
  WatermarkScheme scheme;
  bool two;
  // For SGLang: the first key is used if the context's coin is below this.
  std::uint32_t coin_limit;
  // For vLLM: the logits from which the request's seed draws a key.
  std::array<float, 2> logits;
};

// A request's watermark. Positions are in the history.
struct Marking {
  WatermarkKeys keys;
  double max_probability;
  // The prompt's last `width` ids as they were given, which is how a detector sees placeholders.
  IdSpan prompt_tail;
  int width;         // 0 is off
  int first_marked;  // the first position that has a context
  // A row's context is looked for before the tokens from `first_searched` on, and no further back
  // than `max_history` positions.
  int first_searched;
  int max_history;
};

// The arrays that grow with a request. Those that it does not use are null.
struct History {
  int capacity;
  // Prompt, then output. A prompt id outside the vocabulary is stored as -1.
  std::int32_t* tokens;
  // The distinct tokens that the penalties count, in any order, and how often each occurs.
  std::int32_t* counted_ids;
  std::int32_t* counts;
  // The suffix matches. matches[d - 1] is the length of the longest common suffix of the history
  // and the history without its last d tokens. DRY, n-gram bans and repetition detection read them.
  std::int32_t* matches;
};

// Working memory for counting a whole history: a bin for each token of the vocabulary, then one for
// the number of distinct tokens.
struct Histogram {
  std::uint32_t* bins = nullptr;
  int vocab_size = 0;
};

struct Slot {
  std::uint64_t seed;
  std::uint32_t position_offset;  // the draw's position minus the history's length
  int prompt_length;
  // The most tokens that the history may have, and what a request that needs more fails with.
  int most_tokens;
  Fault when_full;
  StageSet stages;  // those that the request has, inside a think block or outside
  bool fails_on_nan;
  int top_p_reset_id;
  Filters filters;
  Filters thinking_filters;  // with `Stage::thinking_params`
  ReportOptions report;
  const std::int32_t* named_ids;
  IdSpan bias_ids;  // sorted
  const float* bias_values;
  Penalties penalties;
  Dry dry;
  PositionEdits position_edits;
  NgramBan ngram;
  const std::uint32_t* allowed;  // a bitmap, or null
  // Word w is bad_word_ids[bad_word_ends[w - 1] .. bad_word_ends[w]).
  const std::int32_t* bad_word_ids;
  IdSpan bad_word_ends;
  Thinking thinking;
  IdSpan forced_ids;
  Stopping stopping;
  Marking watermark;
  History history;

  [[nodiscard]] SAMEDRAW_INLINE bool has(Stage stage) const { return has_any(set_of(stage)); }
  [[nodiscard]] SAMEDRAW_INLINE bool has_any(StageSet set) const { return (stages & set) != 0; }
};

// What changes as a request gains tokens. All of it can be derived from the history, except a
// fault.
struct alignas(8) SlotState {
  int length;
  int num_counted;
  // Positions in the history, each just after the token or marker that its comment names.
  int thinking_since;  // the open start marker, or -1
  int looped_at;       // the open block's first repetition, under `Thinking::ends_at_loop`, or 0
  int decay_since;     // the last top-p reset id, or the prompt
  int dry_since;       // the last DRY breaker, or 0
  FinishReason finish;
  Fault fault;
};

// The filters of the row that follows `state`.
SAMEDRAW_INLINE const Filters& filters_at(const Slot& slot, const SlotState& state) {
  return slot.has(Stage::thinking_params) && state.thinking_since >= 0 ? slot.thinking_filters
                                                                       : slot.filters;
}

}  // namespace samedraw
