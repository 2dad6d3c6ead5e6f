// The memory that a request takes, worked out before any of it is allocated.
#pragma once

#include <algorithm>

#include "runner/requests/slot_builder.h"
#include "sampling/rules/tracking.h"

namespace samedraw {

// The lengths of a history's arrays, which share one block.
struct HistoryShape {
  int tokens;
  int counted;  // distinct tokens that the penalties count: an id and a count for each
  int matches;  // suffix matches

  HistoryShape(const Slot& slot, int capacity, int vocab_size)
      : tokens(capacity),
        counted(slot.has(Stage::penalties) ? std::min(capacity - first_counted(slot, 0), vocab_size)
                                           : 0),
        matches(std::min(capacity, match_window(slot))) {}

  [[nodiscard]] std::size_t cells() const { return std::size_t{2} * counted + tokens + matches; }

  [[nodiscard]] History at(std::int32_t* base) const {
    std::int32_t* ids = base + tokens;
    std::int32_t* counts = ids + counted;
    return {tokens, base, ids, counts, matches > 0 ? counts + counted : nullptr};
  }
};

// What a request reports about its prompt's tokens.
struct PromptReport {
  PromptReport(const SamplingParams& params, int prompt_length, int vocab_size);

  ReportOptions options;
  int first_token;  // the index in the prompt of the first scored token
  TableShape shape;
  // The length of each scored token's own list of named ids. 0 if all share one list.
  int named_stride = 0;

  [[nodiscard]] std::size_t num_named_ids() const {
    return named_stride == 0 ? options.num_named : shape.named;
  }
  // The ids that `params` names, with each position's list filled up to the stride.
  [[nodiscard]] TokenIds named_ids(const SamplingParams& params) const;
};

// The longest history, up to `max_model_len`, with which a request stays within `memory_limit`.
// Throws LimitError if the `length` that it starts with is too long already.
int longest_history(const RunnerConfig& config, const SlotBuilder& builder,
                    const PromptReport& prompt, int length);

}  // namespace samedraw
