// The work that a runner hands to a backend. Every pointer is to the backend's memory.
#pragma once

#include <cstdint>

#include "samedraw/logits.h"
#include "sampling/jobs/plan.h"
#include "sampling/jobs/score_jobs.h"
#include "sampling/jobs/slot.h"

namespace samedraw {

// One request of a step, or an idle row.
struct Entry {
  int slot;  // -1 is idle
  int num_drafts;
  const std::int32_t* drafts;  // null: the entry's row of `StepJob::drafts`
  int processed_row;           // its first row in `StepJob::processed`, or -1
  Place place;                 // of its first row
  Plan plan;
};

struct Slots {
  const Slot* slots;
  SlotState* states;
  int vocab_size;
};

enum class StepMode : std::uint8_t {
  commit,
  peek,  // as `commit`, and the slots end up as they were
  edit,  // only writes the edited rows of the entries that have processors to `processed`
};

struct StepJob {
  Slots slots;
  // If there are more rows than entries, these are followed by an int32 for each row: its entry.
  const Entry* entries;
  int num_entries;
  StepMode mode;
  // Whether any entry may have a watermark, and any `Plan::wide_marked_draw`.
  bool marked;
  bool wide_marked;
  Logits logits;
  IntMatrix grammar;
  IntMatrix drafts;
  Outcomes outcomes;
  Table table;
  // Dense rows on their way to and from logits processors, and which of those calls failed.
  float* processed;
  const std::int32_t* processor_failed;
  // Null, or a dense row for each `Stage`, written by the stages that apply.
  float* trace;

  // `entry` is entries[index], or a copy.
  [[nodiscard]] SAMEDRAW_INLINE const std::int32_t* drafts_of(const Entry& entry, int index) const {
    return entry.drafts != nullptr ? entry.drafts : drafts.row(index);
  }
};

// Commits tokens that were chosen elsewhere.
struct AppendJob {
  Slots slots;
  int num_entries;
  const std::int32_t* slot_ids;  // -1 is idle
  IntMatrix token_ids;
  const std::int32_t* counts;  // null: every column
  // If it has bins, the job has one entry, and its penalty counts and suffix matches are rebuilt
  // once at the end instead of being updated for each token.
  Histogram histogram;
};

// Adds a drafter's earlier tokens to the histories of a proposal's entries, or takes them out
// again.
struct DraftJob {
  Slots slots;
  const Entry* entries;
  int num_entries;
  IntMatrix token_ids;  // a row ends at its first id outside the vocabulary
  SlotState* saved;     // by slot: the state without those tokens
  bool undo;
};

// Rolls one request back to a history of at most `length` tokens.
struct TruncateJob {
  static constexpr int num_entries = 1;
  Slots slots;
  int slot;
  int length;
  Histogram histogram;  // as for `AppendJob`
};

}  // namespace samedraw
