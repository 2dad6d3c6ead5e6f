// The working memory that jobs need beyond their inputs and results.
#pragma once

#include <algorithm>

#include "samedraw/limits.h"
#include "sampling/jobs/jobs.h"
#include "sampling/row/row.h"

namespace samedraw {

// What the jobs to come may ask of a backend's scratch memory.
struct ScratchNeeds {
  int vocab_size = 0;
  std::int64_t rows = 0;
  bool edits = false;
  // Whole-vocabulary results, DRY, or a top n or kept set of more than `kShortList` tokens.
  bool long_lists = false;
  // The part of `edits` that bans need, which is a few bits a token.
  bool bans = false;

  // All that any job could need.
  static ScratchNeeds most(int vocab_size) { return {vocab_size, kMaxRows, true, true}; }
  // Enough for both.
  ScratchNeeds operator|(const ScratchNeeds& other) const {
    return {std::max(vocab_size, other.vocab_size), std::max(rows, other.rows),
            edits || other.edits, long_lists || other.long_lists, bans || other.bans};
  }
  bool operator==(const ScratchNeeds&) const = default;
};

inline constexpr int kShortList = 1024;

SAMEDRAW_INLINE bool needs_long_lists(const ReportOptions& report) {
  return report.whole_vocab || report.top_n > kShortList || report.max_kept > kShortList;
}

// Calls place(array, number of elements) for each array of a team's `Scratch` that `needs` asks
// for. `Arrays` has members of those names, and a backend may pad `tiles`.
template <class Arrays, class F>
void place_scratch(const ScratchNeeds& needs, std::size_t tiles, Arrays& arrays, F place) {
  if (needs.edits || needs.bans) {
    place(arrays.tile_max, tiles);
    place(arrays.stale, tiles);
    place(arrays.allowed, tiles * kTileWords);
    place(arrays.touched, tiles * kTileWords);
  }
  if (needs.edits) {
    place(arrays.repeated, tiles * kTileWords);
    place(arrays.edited, needs.vocab_size);
  }
  if (needs.long_lists) place(arrays.long_list, needs.vocab_size);
}

}  // namespace samedraw
