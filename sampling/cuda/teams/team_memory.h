// The shared memory of a block that samples.
#pragma once

#include "sampling/cuda/primitives/block.h"
#include "sampling/cuda/workspace.h"
#include "sampling/jobs/slot.h"

namespace samedraw::cuda {

inline constexpr int kListKeys = 2048;
// Rows of up to 294,912 tokens keep their arrays by tile here. Longer ones use the workspace.
inline constexpr int kSharedTiles = 2304;
static_assert(kSharedTiles % kStripTiles == 0);
SAMEDRAW_DEVICE bool fits_shared(int vocab_size) { return vocab_size <= kSharedTiles * kTileSize; }

// A selection among this few keys compares every pair.
inline constexpr int kFewKeys = 192;

// See sampling/cuda/teams/sieve.h.
inline constexpr int kQueuedTokens = 3072;

struct alignas(16) Weighed {
  std::uint64_t level;
  std::uint64_t weight;
};

// A histogram's bin. Only 32-bit atomics are native in shared memory, so weights go in two halves.
struct Bin {
  std::uint32_t low;
  std::uint32_t high;
  std::uint32_t count;
};

// A block's place in the work on a row.
struct Assignment {
  int vocab_size;
  int first_summarized;  // the first row of the launch
  int row;
  int entry;  // the row's, in a step
  // It is block `part` of the `parts` that share the row. After `join`, `parts` is 1 in the block
  // that goes on and 0 in the others.
  int part;
  int parts;
  bool tries_fast_path = false;
  // What the row's summary holds.
  bool has_noise = false;
  bool has_masks = false;
  bool has_estimate = false;
  bool has_raw_total = false;
  bool commits_alone = false;  // see `commit_one_token`
  bool bins_total = false;     // see `Plan::binned_total`
};

// A cached sum over a whole row, which `tile_max` identifies: its mass, and with two `terms` also
// the second sum of `DepthTerm`.
struct SharedTotal {
  const float* tile_max;
  float top;
  float temperature;
  int terms;
  Sums<DepthTerm> sums;
};

struct TeamMemory {
  BlockMemory block;
  // The kernel's argument, where the functions that it calls can reach it.
  union {
    StepJob step_job;
    ScoreJob score_job;
  };
  Workspace workspace;
  Assignment assignment;
  Entry entry;
  Slot slot;
  SlotState state;
  std::array<SharedTotal, kSharedTotals> totals;
  CutBracket bracket;     // of the edited row. Its band is empty if there is none
  std::uint32_t raw_top;  // the `ordinal` of the highest of `raw_tile_max`
  int num_totals;
  int summarized_row;  // the row whose summary is loaded, or -1
  RowWork work;
  bool gave_up;
  bool arrived_last;
  std::array<Key, kListKeys> list;
  std::array<Key, kListKeys> spare;
  alignas(16) std::array<float, kSharedTiles> raw_tile_max;
  alignas(16) std::array<float, kSharedTiles> tile_noise;
  std::array<float, kSharedTiles> tile_max;
  std::array<std::uint32_t, kSharedTiles> stale;
  std::array<std::uint16_t, kSharedTiles> open_tiles;
  // No call leaves anything in these for another.
  union {
    std::array<Weighed, kFewKeys> few;
    std::array<Bin, kThreads> bins;
    std::array<std::uint16_t, kQueuedTokens> queue;
  };
  std::uint64_t weight_above;
  std::uint32_t chosen_bin;
  // For `Counter`s.
  std::uint32_t num_queued;
  std::uint32_t num_found;

  template <class Job>
  SAMEDRAW_DEVICE Job& job() {
    if constexpr (std::is_same_v<Job, StepJob>) {
      return step_job;
    } else {
      return score_job;
    }
  }
};

// Two blocks then fit an A100's multiprocessor, and leave an H100's 92 KB of its L1 cache.
static_assert(sizeof(TeamMemory) <= 81 << 10);

SAMEDRAW_DEVICE TeamMemory& team_memory() { return shared_memory<TeamMemory>(); }

}  // namespace samedraw::cuda
