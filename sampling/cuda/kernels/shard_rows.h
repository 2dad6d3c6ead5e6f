// The kernels of a `ShardJob`. As for whole rows, the first follows the summary kernel, each row
// after a draft has its own blocks where it can, and several blocks share a row's sums.
#pragma once

#include "sampling/cuda/kernels/sample_rows.h"
#include "sampling/cuda/teams/shard_teams.h"
#include "sampling/shards/pipeline.h"

namespace samedraw::cuda {

SAMEDRAW_DEVICE ShardRequest own_request() {
  const auto& memory = shared_memory<ShardMemory>();
  return {memory.job, memory.team.assignment.entry, memory.team.entry, memory.entry,
          memory.team.slot};
}

// Row `row` of the block's request, which follows the drafts `ahead`. Its job, entry and request
// are in shared memory, and the compiler can only make use of that if no call is passed the whole.
SAMEDRAW_DEVICE ShardRow own_shard_row(int row, const SlotState& state, IdSpan ahead) {
  auto& memory = shared_memory<ShardMemory>();
  Decision* decisions = memory.job.decisions + memory.team.entry.place.row;
  return {own_request(),  row,
          state,          ahead,
          memory.columns, memory.columns.first == 0 ? decisions[row] : memory.decision};
}

template <ShardPhase kPhase>
SAMEDRAW_OUTLINE Choice run_row_in_general(int row, SlotState state, IdSpan ahead) {
  BlockShardTeam team;
  return run_shard_row<kPhase>(team, own_shard_row(row, state, ahead));
}

// The first or second phase of the block's own row, with no change to its request.
template <ShardPhase kPhase>
SAMEDRAW_DEVICE void run_own_shard_row() {
  const auto& memory = shared_memory<ShardMemory>();
  BlockShardTeam team;
  const int row = memory.team.assignment.row - static_cast<int>(memory.team.entry.place.row);
  WithoutBarriers unsynchronised;  // barriers follow before these words are written again
  if (kPhase == ShardPhase::offer) clear_messages(unsynchronised, own_request(), row, 1);
  IdSpan ahead;
  if (!is_own_row_reached(memory.job.step, ahead)) return;
  SlotState state = memory.team.state;
  state.length += row;
  if constexpr (kPhase == ShardPhase::offer) {
    if (fits_shared(memory.columns.count)) {
      FastShardTeam fast;
      write_offer(fast, own_shard_row(row, state, ahead));
      if (!FastShardTeam::gave_up()) return;
      clear_messages(team, own_request(), row, 1);
    }
  }
  run_row_in_general<kPhase>(row, state, ahead);
}

// The last phase for a `Plan::untracked` request.
SAMEDRAW_DEVICE void finish_untracked() {
  const auto& memory = shared_memory<ShardMemory>();
  const auto choice_of = [&](int row) {
    SlotState state = memory.team.state;
    state.length += row;
    return run_row_in_general<ShardPhase::finish>(row, state, {});
  };
  IdSpan none;
  if (memory.team.assignment.commits_alone && is_own_row_reached(memory.job.step, none)) {
    const Choice choice = choice_of(0);
    if (choice.fault == Fault::none) return commit_one_token(memory.job.step, choice);
  }
  commit_untracked(memory.job.step, choice_of);
}

// Block `part`'s share of a shard, in whole tiles.
SAMEDRAW_DEVICE ShardColumns columns_of_part(int width, int part, int parts) {
  const int each = divide_up(tiles_for(width), parts) * kTileSize;
  return {part * each, lesser(each, width - part * each)};
}

template <ShardPhase kPhase>
SAMEDRAW_DEVICE void run_shard_block(const ShardJob& job, const Launch& launch, int row, int part) {
  const int index = entry_of_row(job.step, row);
  // Copies, so that their loads are in flight together.
  const Entry entry = job.step.entries[index];
  const ShardEntry shard = job.entries[index];
  const auto first_row = static_cast<int>(entry.place.row);
  const bool by_row = (kPhase != ShardPhase::finish) & (entry.slot >= 0) &
                      (shard.plan.method != ShardMethod::owner) &
                      ((entry.num_drafts == 0) | entry.plan.independent_rows);
  const bool splits = (kPhase == ShardPhase::sum) & by_row & shard.plan.splits_sums;
  const int width = launch.vocab_size;
  const ShardColumns own = kPhase == ShardPhase::sum ? columns_of_part(width, part, launch.parts)
                                                     : ShardColumns{0, width};
  if ((!launch.rows.owns(first_row)) | ((part > 0) & !(splits & (own.count > 0))) |
      ((row > first_row) & !by_row))
    return;

  auto& memory = shared_memory<ShardMemory>();
  const auto assignment = [&] {
    const int first_id = job.first_id(job.rank);
    memory.entry = shard;
    memory.columns = splits ? own : ShardColumns{0, width};
    memory.first_id = first_id + own.first;
    Assignment assigned{width, launch.rows.first, row, index, 0, 1};
    assigned.commits_alone = entry.num_drafts == 0 && job.step.mode == StepMode::commit;
    if (kPhase != ShardPhase::offer) return assigned;
    const Plan plan = shard_summary_plan(entry.plan, shard.plan, first_id);
    assigned.has_noise = plan.wide_draw;
    assigned.has_masks = plan.masked || plan.penalises_prompt ||
                         (job.step.grammar.data != nullptr && starts_on_word(first_id));
    return assigned;
  };
  BlockTeam::assign(job, memory.job, *launch.workspace, assignment, job.step.slots,
                    job.step.entries + index);
  WithoutBarriers unsynchronised;
  if (row == 0 && part == 0) write_message_head<kPhase>(unsynchronised, job);

  BlockShardTeam team;
  if constexpr (kPhase == ShardPhase::finish) {
    if (skip_if_no_rows(team, memory.job.step, memory.team.entry, index)) return;
    if (entry.plan.untracked) return finish_untracked();
  } else {
    if (by_row) return run_own_shard_row<kPhase>();
    if (entry.slot < 0) return;
  }
  run_rows_in_turn<kPhase>(
      team, own_request(), memory.team.state,
      [](int next, const SlotState& state) { return run_row_in_general<kPhase>(next, state, {}); });
}

// The grid is that of `entry_kernel`.
template <ShardPhase kPhase, int kResident>
static __global__ void __launch_bounds__(kThreads, kResident)
    shard_kernel(const __grid_constant__ ShardJob job, const __grid_constant__ Launch launch) {
  for_own_rows(launch, [&](int row) {
    run_shard_block<kPhase>(job, launch, row, static_cast<int>(blockIdx.y));
  });
  if (kPhase == ShardPhase::offer) wait_for_previous_launch();  // as `entry_kernel` does
}

template <int kResident>
static RowKernel<ShardJob> shard_kernel_of(ShardPhase phase) {
  if (phase == ShardPhase::offer) return shard_kernel<ShardPhase::offer, kResident>;
  return phase == ShardPhase::sum ? shard_kernel<ShardPhase::sum, kResident>
                                  : shard_kernel<ShardPhase::finish, kResident>;
}

}  // namespace samedraw::cuda
