// What follows the choice of a token: verifying drafts, and committing to the request.
#pragma once

#include "sampling/cuda/teams/shared_row.h"
#include "sampling/rules/pipeline.h"

namespace samedraw::cuda {

// Where a request's rows are independent, each is sampled by its own blocks, and the last row to be
// done verifies them all. Otherwise the blocks of the first row sample one after another.
SAMEDRAW_DEVICE bool has_parallel_rows(const Entry& entry) {
  return entry.num_drafts > 0 && entry.plan.independent_rows && entry.processed_row < 0;
}

// A block's loops, for writes that no thread reads before some later barrier.
struct WithoutBarriers : Block {
  template <class F>
  SAMEDRAW_DEVICE static void once(F action) {
    if (thread_index() == 0) action();
  }

  template <class F>
  SAMEDRAW_DEVICE static void for_each(int n, F action) {
    share(n, action);
  }
};

// Commits to a `Plan::untracked` request, all but the penalties' counts: see `count_new_tokens`.
struct UntrackedTeam : WithoutBarriers {
  static constexpr bool kTracksState = false;
  static constexpr bool kDenseRows = false;
};

// Adds the `count` tokens that the block has just committed to the penalties' counts.
SAMEDRAW_OUTLINE inline void count_new_tokens(SlotState* committed, int count, int last) {
  const TeamMemory& memory = team_memory();
  const History history = memory.slot.history;
  Block team;
  int counted = memory.state.num_counted;
  __syncthreads();
  SAMEDRAW_NO_UNROLL
  for (int i = 0; i < count; ++i) {
    const int token = i + 1 < count ? history.tokens[memory.state.length + i] : last;
    counted = count_token(team, history, counted, token, 1);
  }
  if (thread_index() == 0) committed->num_counted = counted;
}

// What `EntryStep` does for an untracked request with no drafts, in `StepMode::commit`. It works on
// copies, whose loads are in flight together.
SAMEDRAW_DEVICE void commit_one_token(const StepJob& job, const Choice& choice) {
  const TeamMemory& memory = team_memory();
  const Slot slot = memory.slot;
  SlotState* committed = job.slots.states + memory.entry.slot;
  const Outcomes out = job.outcomes;
  const int index = memory.assignment.entry;
  const int output_start = memory.state.length - slot.prompt_length;
  UntrackedTeam team;
  Request request(team, slot, memory.state);
  request.add_in_bulk(choice.token);
  UntrackedTeam::once([&] { out.token_ids[std::int64_t{index} * out.max_tokens] = choice.token; });
  write_outcome(team, out, index, 1, choice.num_nans, output_start, request.state(), committed);
  if (slot.has(Stage::penalties)) count_new_tokens(committed, 1, choice.token);
}

// Verifies an untracked request's rows. choice_of(row) gives them in turn.
template <class F>
SAMEDRAW_DEVICE void commit_untracked(const StepJob& shared_job, F choice_of) {
  const TeamMemory& memory = team_memory();
  // Copies, which need not be loaded again after each store.
  const StepJob job = shared_job;
  const Entry entry = memory.entry;
  const Slot slot = memory.slot;
  UntrackedTeam team;
  EntryStep step(team, job, entry, memory.assignment.entry, Request(team, slot, memory.state));
  int last = -1;
  SAMEDRAW_NO_UNROLL
  while (step.wants_row()) {
    const Choice choice = choice_of(step.verified());
    if (choice.fault == Fault::none && choice.token >= 0) last = choice.token;
    step.verify(choice);
  }
  step.commit();
  if (job.mode == StepMode::commit && slot.has(Stage::penalties))
    count_new_tokens(job.slots.states + entry.slot, step.verified(), last);
}

// Follows the choice for the block's row, unless `commit_one_token` serves. Out of line, it leaves
// room for the fast path in the code that a launch prefetches.
template <class Team>
SAMEDRAW_OUTLINE void verify_and_commit(Choice choice) {
  Team team;
  const TeamMemory& memory = team_memory();
  const StepJob& job = memory.step_job;
  const Entry& entry = memory.entry;
  const bool parallel = has_parallel_rows(entry);
  if (!Team::join() || (parallel && !hand_over(choice, entry))) return;
  HandedOver handed_over;
  if (parallel && entry.plan.untracked && job.mode != StepMode::edit)
    return commit_untracked(job, [&](int row) { return handed_over.read(entry, row); });
  EntryStep step(team, job, entry, memory.assignment.entry,
                 Request(team, memory.slot, memory.state));
  SAMEDRAW_NO_UNROLL
  while (step.wants_row()) {
    if (parallel) {
      choice = handed_over.read(entry, step.verified());
    } else if (!Team::kFastPath && step.verified() > 0) {
      choice = step.choose();
    }
    step.verify(choice);
  }
  step.commit();
}

}  // namespace samedraw::cuda
