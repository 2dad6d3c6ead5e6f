// The kernel that samples or scores rows, after their summaries are written.
#pragma once

#include "sampling/cuda/kernels/commit.h"
#include "sampling/cuda/kernels/kernels.h"
#include "sampling/cuda/teams/fast_team.h"

namespace samedraw::cuda {

// False if the request has ended, or an invalid draft comes before the block's own row. Otherwise
// this sets `ahead` to the drafts before that row.
SAMEDRAW_DEVICE bool is_own_row_reached(const StepJob& job, IdSpan& ahead) {
  const TeamMemory& memory = team_memory();
  const int row = memory.assignment.row - static_cast<int>(memory.entry.place.row);
  Block team;
  if (!Request(team, memory.slot, memory.state).check_open()) return false;
  if (row == 0) return true;
  ahead = IdSpan(job.drafts_of(memory.entry, memory.assignment.entry), row);
  const auto is_invalid = [&](int i) {
    return static_cast<int>(ahead[i] < 0 || ahead[i] >= job.slots.vocab_size);
  };
  return Block::max_of_few(row, 0, is_invalid) == 0;  // no token will match such a draft
}

template <class Team>
SAMEDRAW_DEVICE Choice choose_own_row(Team& team, const StepJob& job) {
  const TeamMemory& memory = team_memory();
  const Entry& entry = memory.entry;
  IdSpan ahead;
  if (!is_own_row_reached(job, ahead)) return {};
  const int row = size_of(ahead);
  if constexpr (!Team::kFastPath) {
    return choose_token_outlined(team, job, entry, row, memory.slot, memory.state, ahead);
  } else {
    return choose_token(team, job, entry, row, memory.slot, memory.state, ahead);
  }
}

// For the row that the block is assigned to. Returns false if the team gave up on it.
template <class Team>
SAMEDRAW_DEVICE bool sample_row(const StepJob& job) {
  Team team;
  const TeamMemory& memory = team_memory();
  const Entry& entry = memory.entry;
  if (!Team::kFastPath && skip_if_no_rows(team, job, entry, memory.assignment.entry)) return true;
  Choice choice = choose_own_row(team, job);
  choice.token = uniform_in_warp(choice.token);
  const bool gave_up = Team::gave_up();
  if (Team::kFastPath && (memory.assignment.commits_alone & !gave_up & (choice.token >= 0))) {
    commit_one_token(job, choice);
    return true;
  }
  if (gave_up) return false;
  verify_and_commit<Team>(choice);
  return true;
}

template <class Team>
SAMEDRAW_DEVICE bool sample_row(const ScoreJob& job) {
  Team team;
  run_entry(team, job, team_memory().assignment.row);
  return !Team::gave_up();
}

// Steps with a watermark have a kernel of their own. In a shared one, even a call that is never
// made costs registers, which slowed other requests by up to 6%.
template <class Team>
struct WithWatermarks : Team {
  static constexpr bool kWatermarks = true;
};

template <class Team, bool kMarked>
using TeamFor = std::conditional_t<kMarked, WithWatermarks<Team>, Team>;

template <class Job, bool kMarked>
SAMEDRAW_OUTLINE void general_path() {
  sample_row<TeamFor<BlockTeam, kMarked>>(team_memory().job<Job>());
}

// False if the block has no part in the row.
template <bool kMarked>
SAMEDRAW_DEVICE bool assign_row(const StepJob& job, const Launch& launch, int row, int part) {
  const int index = entry_of_row(job, row);
  const Entry entry = job.entries[index];  // a copy, so that its loads are in flight together
  const Plan plan = entry.plan;
  const bool ordinary =
      (entry.processed_row < 0) & (job.mode != StepMode::edit) & (job.trace == nullptr);
  const auto first_row = static_cast<int>(entry.place.row);
  if ((!launch.rows.owns(first_row)) | ((part > 0) & !ordinary) |
      ((row > first_row) & !has_parallel_rows(entry)))
    return false;
  const auto assignment = [&]() -> Assignment {
    const bool common = plan.common & ordinary & ((entry.num_drafts == 0) | plan.independent_rows);
    return {
        .vocab_size = launch.vocab_size,
        .first_summarized = launch.rows.first,
        .row = row,
        .entry = index,
        .part = part,
        .parts = plan.edited_total & ordinary ? launch.parts : 1,
        .tries_fast_path = common && fits_shared(launch.vocab_size),
        .has_noise = plan.wide_draw || (kMarked && plan.wide_marked_draw),
        .has_masks = plan.masked || plan.penalises_prompt || job.grammar.data != nullptr,
        .has_estimate = plan.estimated_total,
        .has_raw_total = plan.raw_total && sums_raw_rows(job),
        .commits_alone = plan.untracked && entry.num_drafts == 0 && job.mode == StepMode::commit,
        .bins_total = plan.binned_total && ordinary};
  };
  BlockTeam::assign(job, team_memory().step_job, *launch.workspace, assignment, job.slots,
                    job.entries + index);
  return true;
}

template <bool kMarked>
SAMEDRAW_DEVICE bool assign_row(const ScoreJob& job, const Launch& launch, int row, int part) {
  BlockTeam::assign(job, team_memory().score_job, *launch.workspace, [&]() -> Assignment {
    const bool common =
        job.pass == ScorePass::whole_rows && !job.kept.given() && !needs_long_lists(job.report);
    return {.vocab_size = launch.vocab_size,
            .first_summarized = launch.rows.first,
            .row = row,
            .entry = row,
            .part = part,
            .parts = launch.parts,
            .tries_fast_path = common && fits_shared(launch.vocab_size)};
  });
  return true;
}

// Calls run(row) for the block's rows, with barriers between. It has at least one.
template <class F>
SAMEDRAW_DEVICE void for_own_rows(const Launch& launch, F run) {
  SAMEDRAW_NO_UNROLL
  for (auto row = static_cast<int>(blockIdx.x);; __syncthreads()) {
    run(launch.rows.first + row);
    row += static_cast<int>(gridDim.x);
    if (row >= launch.rows.count) return;
  }
}

// The grid is rows by parts. With more rows than it has columns, a block takes several in turn.
template <class Job, bool kMarked = false, int kResident = kBlocksPerMultiprocessor>
static __global__ void __launch_bounds__(kThreads, kResident)
    entry_kernel(const __grid_constant__ Job job, const __grid_constant__ Launch launch) {
  if constexpr (std::is_same_v<Job, StepJob>) {
    // A row has further blocks only to share a sum. The others should cost as little as can be.
    const int row = launch.rows.first + static_cast<int>(blockIdx.x);
    if (blockIdx.y > 0 && !job.entries[entry_of_row(job, row)].plan.edited_total) return;
  }
  for_own_rows(launch, [&](int row) {
    if (!assign_row<kMarked>(job, launch, row, static_cast<int>(blockIdx.y))) return;
    if (team_memory().assignment.tries_fast_path &&
        sample_row<TeamFor<FastTeam, kMarked>>(team_memory().job<Job>()))
      return;
    general_path<Job, kMarked>();
  });
  // Waits even if it read no row, so that the stream does not move on while the summary kernel is
  // still writing.
  if (blockIdx.y == 0) wait_for_previous_launch();
}

}  // namespace samedraw::cuda
