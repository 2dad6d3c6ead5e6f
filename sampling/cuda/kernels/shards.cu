// The kernels of a `ShardJob`. As for whole rows, the first follows the summary kernel, each row
// after a draft has its own blocks where it can, and several blocks share a row's sums.
#include "sampling/cuda/kernels/sample_rows.h"
#include "sampling/cuda/teams/shard_teams.h"
#include "sampling/shards/pipeline.h"

namespace samedraw::cuda {

SAMEDRAW_DEVICE ShardRequest own_request() {
  const auto& memory = shared_memory<ShardMemory>();
  return {memory.job, memory.team.assignment.entry, memory.team.entry, memory.entry,
          memory.team.slot};
}

// The block's own row, which follows the drafts `ahead`.
SAMEDRAW_DEVICE ShardRow own_shard_row(IdSpan ahead) {
  auto& memory = shared_memory<ShardMemory>();
  SlotState state = memory.team.state;
  state.length += size_of(ahead);
  return {own_request(),
          size_of(ahead),
          state,
          ahead,
          memory.columns,
          memory.columns.first == 0 ? memory.job.decisions[memory.team.assignment.row]
                                    : memory.decision};
}

// The first or second phase of the block's own row, with no change to its request.
template <ShardPhase kPhase>
SAMEDRAW_DEVICE void run_own_shard_row() {
  const auto& memory = shared_memory<ShardMemory>();
  BlockShardTeam team;
  const int row = memory.team.assignment.row - static_cast<int>(memory.team.entry.place.row);
  if (kPhase == ShardPhase::summarize) clear_messages(team, own_request(), row, 1);
  IdSpan ahead;
  if (!is_own_row_reached(memory.job.step, ahead)) return;
  const ShardRow at = own_shard_row(ahead);
  if constexpr (kPhase == ShardPhase::summarize) {
    if (fits_shared(at.columns.count)) {
      FastShardTeam fast;
      summarize_shard(fast, at);
      if (!FastShardTeam::gave_up()) return;
      clear_messages(team, own_request(), row, 1);
    }
  }
  run_shard_row<kPhase>(team, at);
}

// The last phase for a request that `commit_untracked` can serve. False if it gives no token.
SAMEDRAW_DEVICE bool finish_untracked() {
  const auto& memory = shared_memory<ShardMemory>();
  BlockShardTeam team;
  IdSpan ahead;
  if (!is_own_row_reached(memory.job.step, ahead)) return false;
  const Choice choice = finish_shard_row(team, own_shard_row(ahead));
  if (choice.fault != Fault::none) return false;
  commit_untracked(memory.job.step, choice);
  return true;
}

// Block `part`'s share of a shard, in whole tiles.
SAMEDRAW_DEVICE ShardColumns columns_of_part(int width, int part, int parts) {
  const int each = divide_up(tiles_for(width), parts) * kTileSize;
  return {part * each, lesser(each, width - part * each)};
}

template <ShardPhase kPhase>
SAMEDRAW_DEVICE void run_shard_block(const ShardJob& job, const Launch& launch, int row, int part) {
  const int index = entry_of_row(job.step, row);
  const Entry entry =
      job.step.entries[index];  // copies, so that their loads are in flight together
  const ShardEntry shard = job.entries[index];
  const auto first_row = static_cast<int>(entry.place.row);
  if (!launch.rows.owns(first_row)) return;
  const bool by_row = kPhase != ShardPhase::finish && entry.slot >= 0 &&
                      shard.plan.method != ShardMethod::owner &&
                      (entry.num_drafts == 0 || entry.plan.independent_rows);
  const bool splits = kPhase == ShardPhase::sum && by_row && shard.plan.splits_sums;
  const ShardColumns columns = columns_of_part(job.width(), part, splits ? launch.parts : 1);
  if ((part > 0 && columns.count <= 0) || (row > first_row && !by_row)) return;

  Assignment assignment{launch.vocab_size, launch.rows.first, row, index, 0, 1};
  if (kPhase == ShardPhase::summarize) {
    const Plan plan = shard_summary_plan(entry.plan, shard.plan, job.first_id(job.rank));
    assignment.has_noise = plan.wide_draw;
    assignment.has_masks =
        plan.masked || plan.lowers_prompt ||
        (job.step.grammar.data != nullptr && starts_on_word(job.first_id(job.rank)));
  }
  BlockTeam::assign(job.step, *launch.workspace, job.step.entries + index, assignment);
  auto& memory = shared_memory<ShardMemory>();
  BlockTeam::set_word(memory.job, BlockTeam::word_of(job));
  if (thread_index() == 0) {
    memory.entry = shard;
    memory.columns = columns;
    memory.first_id = job.first_id(job.rank) + columns.first;
    memory.team.num_totals = 0;
    memory.team.bracket.band = Band::nothing();
  }
  __syncthreads();

  BlockShardTeam team;
  if (row == 0 && part == 0) write_message_head<kPhase>(team, memory.job);
  if constexpr (kPhase == ShardPhase::finish) {
    if (skip_if_no_rows(team, memory.job.step, memory.team.entry, index)) return;
    const bool untracked = entry.plan.untracked && entry.num_drafts == 0;
    if (untracked && job.step.mode == StepMode::commit && finish_untracked()) return;
  } else {
    if (by_row) return run_own_shard_row<kPhase>();
    if (entry.slot < 0) return;
  }
  run_rows_in_turn<kPhase>(team, own_request(), memory.team.state);
}

// The grid is that of `entry_kernel`.
template <ShardPhase kPhase>
static __global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    shard_kernel(const __grid_constant__ ShardJob job, const __grid_constant__ Launch launch) {
  SAMEDRAW_NO_UNROLL
  for (auto row = static_cast<int>(blockIdx.x); row < launch.rows.count;
       row += static_cast<int>(gridDim.x)) {
    run_shard_block<kPhase>(job, launch, launch.rows.first + row, static_cast<int>(blockIdx.y));
  }
  if (kPhase == ShardPhase::summarize) wait_for_previous_launch();  // as `entry_kernel` does
}

RowKernel<ShardJob> shard_kernel_for(ShardPhase phase) {
  if (phase == ShardPhase::summarize) return shard_kernel<ShardPhase::summarize>;
  return phase == ShardPhase::sum ? shard_kernel<ShardPhase::sum>
                                  : shard_kernel<ShardPhase::finish>;
}

}  // namespace samedraw::cuda
