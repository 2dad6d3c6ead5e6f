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

SAMEDRAW_DEVICE int entry_of_row(const StepJob& job, int row) {
  if (job.logits.rows == job.num_entries) return row;
  return reinterpret_cast<const std::int32_t*>(job.entries + job.num_entries)[row];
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
          .lowers_prompt = whole.lowers_prompt && starts_on_word(first_id)};
}

// Says that a job's rows are shards, unless `entries` is null.
struct SummarizedShards {
  const ShardEntry* entries = nullptr;
  int first_id = 0;
};

// What a launch of `entry_kernel` covers.
struct Launch {
  RowRange rows;
  int parts;  // blocks for each row
  int vocab_size;
  const Workspace* workspace;
};

// The kernels with a warp for each strip, for one kind of row.
struct StripKernels {
  void (*summary)(StepJob, int first_row, const Workspace*, SummarizedShards);
  void (*total)(StepJob, int first_row, const Workspace*);
  void (*watermark)(StepJob, int first_row, const Workspace*);
};

StripKernels strip_kernels_for(DType dtype, bool regular);

// A kernel with a block, or a few, for each row.
template <class Job>
using RowKernel = void (*)(Job, Launch);

RowKernel<StepJob> step_kernel();
RowKernel<StepJob> marked_step_kernel();
RowKernel<ScoreJob> score_kernel();
RowKernel<ShardJob> shard_kernel_for(ShardPhase phase);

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
