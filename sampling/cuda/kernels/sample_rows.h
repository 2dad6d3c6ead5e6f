// The kernel that samples or scores rows, after their summaries are written.
#pragma once

#include "sampling/cuda/kernels/kernels.h"
#include "sampling/cuda/teams/fast_team.h"
#include "sampling/rules/pipeline.h"

namespace samedraw::cuda {

// Where a request's rows are independent, each is sampled by its own blocks, and the last row to be
// done verifies them all. Otherwise the blocks of the first row sample one after another.
SAMEDRAW_DEVICE bool has_parallel_rows(const Entry& entry) {
  return entry.num_drafts > 0 && entry.plan.independent_rows && entry.processed_row < 0;
}

// False if the request has ended, or an invalid draft comes before the block's own row. Otherwise
// this sets `ahead` to the drafts before that row.
SAMEDRAW_DEVICE bool is_own_row_reached(const StepJob& job, IdSpan& ahead) {
  const TeamMemory& memory = team_memory();
  const int row = memory.assignment.row - static_cast<int>(memory.entry.place.row);
  Block team;
  if (!Request(team, memory.slot, memory.state).check_open()) return false;
  if (row > 0) ahead = IdSpan(job.drafts_of(memory.assignment.entry), row);
  SAMEDRAW_NO_UNROLL
  for (const int id : ahead) {
    if (id < 0 || id >= job.slots.vocab_size) return false;  // no token will match it
  }
  return true;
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

// The loops of a block's first thread, while the others have nothing left to do.
struct FirstThread {
  template <class F>
  SAMEDRAW_DEVICE static void once(F action) {
    action();
  }

  template <class F>
  SAMEDRAW_DEVICE static void for_each(int n, F action) {
    SAMEDRAW_NO_UNROLL
    for (int i = 0; i < n; ++i) action(i);
  }
};

// Adds a token to the penalties' counts of the block's copy of its request.
SAMEDRAW_OUTLINE inline void count_untracked(int token) {
  TeamMemory& memory = team_memory();
  Block team;
  const int counted = count_token(team, memory.slot.history, memory.state.num_counted, token, 1);
  if (thread_index() == 0) memory.state.num_counted = counted;
}

// Commits the token of a `Plan::untracked` request with no drafts, in place of `EntryStep`. One
// thread does it with no barrier, from copies whose loads are in flight together.
SAMEDRAW_DEVICE void commit_untracked(const StepJob& job, const Choice& choice) {
  const TeamMemory& memory = team_memory();
  if (memory.slot.has(Stage::penalties)) count_untracked(choice.token);
  if (thread_index() > 0) return;
  const Outcomes out = job.outcomes;
  const Slot slot = memory.slot;
  const int index = memory.assignment.entry;
  const int output_start = memory.state.length - slot.prompt_length;
  SlotState* committed = job.slots.states + memory.entry.slot;
  FirstThread thread;
  Request request(thread, slot, memory.state);
  request.add_in_bulk(choice.token);
  out.token_ids[std::int64_t{index} * out.max_tokens] = choice.token;
  write_outcome(thread, out, index, 1, choice.num_nans, output_start, request.state(), committed);
}

// What follows the choice for the block's row, unless `commit_untracked` serves. Out of line, it
// leaves room for the fast path in the code that a launch prefetches.
template <class Team>
SAMEDRAW_OUTLINE void verify_and_commit(Choice choice) {
  Team team;
  const TeamMemory& memory = team_memory();
  const StepJob& job = memory.step_job;
  const Entry& entry = memory.entry;
  if (!Team::join() || (has_parallel_rows(entry) && !hand_over(choice, entry))) return;
  EntryStep step(team, job, entry, memory.assignment.entry,
                 Request(team, memory.slot, memory.state));
  HandedOver handed_over;
  SAMEDRAW_NO_UNROLL
  while (step.wants_row()) {
    if (has_parallel_rows(entry)) {
      choice = handed_over.read(entry, step.verified());
    } else if (!Team::kFastPath && step.verified() > 0) {
      choice = step.choose();
    }
    step.verify(choice);
  }
  step.commit();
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
    commit_untracked(job, choice);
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

template <class Job, bool kMarked>
SAMEDRAW_DEVICE void sample_fast_if(bool common, int vocab_size) {
  common = common && fits_shared(vocab_size);
  if (common && sample_row<TeamFor<FastTeam, kMarked>>(team_memory().job<Job>())) return;
  general_path<Job, kMarked>();
}

template <bool kMarked>
SAMEDRAW_DEVICE void run_row(const StepJob& job, const Launch& launch, int row, int part) {
  const int index = entry_of_row(job, row);
  const Entry entry = job.entries[index];  // a copy, so that its loads are in flight together
  const Plan plan = entry.plan;
  const bool ordinary =
      entry.processed_row < 0 && job.mode != StepMode::edit && job.trace == nullptr;
  const int parts = plan.edited_total && ordinary ? launch.parts : 1;
  const auto first_row = static_cast<int>(entry.place.row);
  if (!launch.rows.owns(first_row)) return;
  if (part >= parts || (row > first_row && !has_parallel_rows(entry))) return;
  const bool common = plan.common && ordinary && (entry.num_drafts == 0 || plan.independent_rows);
  BlockTeam::assign(job, *launch.workspace, job.entries + index,
                    {launch.vocab_size, launch.rows.first, row, index, part, parts,
                     plan.wide_draw || (kMarked && plan.wide_marked_draw),
                     plan.masked || plan.lowers_prompt || job.grammar.data != nullptr,
                     plan.estimated_total, plan.raw_total && sums_raw_rows(job),
                     plan.untracked && entry.num_drafts == 0 && job.mode == StepMode::commit,
                     plan.binned_total && ordinary});
  sample_fast_if<StepJob, kMarked>(common, launch.vocab_size);
}

template <bool kMarked>
SAMEDRAW_DEVICE void run_row(const ScoreJob& job, const Launch& launch, int row, int part) {
  BlockTeam::assign(job, *launch.workspace, nullptr,
                    {launch.vocab_size, launch.rows.first, row, row, part, launch.parts});
  sample_fast_if<ScoreJob, kMarked>(
      job.pass == ScorePass::whole_rows && !job.kept.given() && !needs_long_lists(job.report),
      launch.vocab_size);
}

// The grid is rows by parts. With more rows than it has columns, a block takes several in turn.
template <class Job, bool kMarked = false>
static __global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    entry_kernel(const __grid_constant__ Job job, const __grid_constant__ Launch launch) {
  if constexpr (std::is_same_v<Job, StepJob>) {
    // Most blocks beyond a row's first have no part in it, and should cost as little as can be.
    const int row = launch.rows.first + static_cast<int>(blockIdx.x);
    if (blockIdx.y > 0 && !job.entries[entry_of_row(job, row)].plan.edited_total) return;
  }
  SAMEDRAW_NO_UNROLL
  for (auto row = static_cast<int>(blockIdx.x); row < launch.rows.count;
       row += static_cast<int>(gridDim.x)) {
    run_row<kMarked>(job, launch, launch.rows.first + row, static_cast<int>(blockIdx.y));
    if (launch.rows.count == static_cast<int>(gridDim.x)) break;  // without reloading `row`
  }
  // Waits even if it read no row, so that the stream does not move on while the summary kernel is
  // still writing.
  if (blockIdx.y == 0) wait_for_previous_launch();
}

}  // namespace samedraw::cuda
