// The kernels, as the host sees them. Each .cu file in this folder is compiled by itself, and hands
// out pointers to its kernels. No block ever waits for another in its own launch.
#pragma once

#include "sampling/cuda/teams/team_memory.h"
#include "sampling/device/backend.h"
#include "sampling/jobs/shard_job.h"

namespace samedraw::cuda {

inline constexpr int kSummaryThreads = 128;
inline constexpr int kSummaryBlocksPerMultiprocessor = 5;
inline constexpr int kSummaryWarps = kSummaryThreads / kLanes;
// Two blocks of 256 threads with 128 registers each fill a multiprocessor. Some GPUs have shared
// memory for only one.
inline constexpr int kBlocksPerMultiprocessor = 2;

// Null if each entry has one row.
SAMEDRAW_INLINE const std::int32_t* entries_by_row(const StepJob& job) {
  if (job.logits.rows == job.num_entries) return nullptr;
  return reinterpret_cast<const std::int32_t*>(job.entries + job.num_entries);
}

SAMEDRAW_DEVICE int entry_of_row(const StepJob& job, int row) {
  return job.logits.rows == job.num_entries ? row : entries_by_row(job)[row];
}

// Whether a step launches `total_kernel`. A graph cannot know what its requests will ask for, but
// its output has room for logprobs only if some may.
SAMEDRAW_INLINE bool sums_raw_rows(const StepJob& job) {
  return job.table.ids != nullptr && job.mode != StepMode::edit;
}

// The bitmaps of a shard's edits can be read where they are only if it starts on one of their
// words.
SAMEDRAW_INLINE bool starts_on_word(int first_id) { return first_id % 32 == 0; }

// What the summary of a shard holds.
SAMEDRAW_INLINE Plan shard_summary_plan(const Plan& whole, const ShardPlan& shard, int first_id) {
  return {.wide_draw = shard.method == ShardMethod::frontier,
          .masked = whole.masked && starts_on_word(first_id),
          .penalises_prompt = whole.penalises_prompt && starts_on_word(first_id)};
}

// The arguments of the summary and total launches.
struct FirstRead {
  Logits logits;
  Slots slots;  // a job with no entries has only the vocabulary's size
  const Workspace* workspace;
  int first_row = 0;
  const Entry* entries = nullptr;
  const std::int32_t* entry_of_row = nullptr;  // see `entries_by_row`
  IntMatrix grammar = {};
  // Whether the sampling launch has several blocks for each row.
  bool shares_rows = false;
  // For rows that are shards.
  const ShardEntry* shard_entries = nullptr;
  int first_id = 0;
};

// What a launch of `entry_kernel` covers.
struct Launch {
  RowRange rows;
  int parts;  // blocks for each row
  int vocab_size;
  const Workspace* workspace;
};

// The kernels that read whole rows, for one kind of row.
struct StripKernels {
  void (*summary)(FirstRead);
  void (*total)(FirstRead);
  void (*watermark)(StepJob, int first_row, const Workspace*);
  int warps_per_strip;
};

// With `few_rows`, four warps share each strip.
StripKernels strip_kernels_for(DType dtype, bool regular, bool few_rows);

// A kernel with a block, or a few, for each row.
template <class Job>
using RowKernel = void (*)(Job, Launch);

RowKernel<StepJob> step_kernel();
RowKernel<StepJob> marked_step_kernel();
RowKernel<ScoreJob> score_kernel();
RowKernel<ShardJob> shard_kernel_for(ShardPhase phase);
// These run one block on each multiprocessor. With twice the registers, they spill none.
RowKernel<StepJob> small_step_kernel();
RowKernel<ShardJob> small_shard_kernel_for(ShardPhase phase);

// The kernels that need no summary.
struct OtherKernels {
  std::array<void (*)(GradientJob), 3> gradient;  // by `DType`
  void (*merge_scores)(ScoreMergeJob);
  void (*append)(AppendJob);
  void (*truncate)(TruncateJob);
  void (*drafts)(DraftJob);
  void (*copy)(const Copy*);
  void (*fill)(std::uint32_t* to, std::uint32_t word, std::size_t words);
};

OtherKernels other_kernels();

}  // namespace samedraw::cuda
