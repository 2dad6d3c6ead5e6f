// The kernels. No block ever waits for another in its own launch.
#pragma once

#include "sampling/cuda/first_read/summary.h"
#include "sampling/cuda/teams/fast_team.h"
#include "sampling/cuda/teams/gradient_team.h"
#include "sampling/device/backend.h"
#include "sampling/jobs/shard_job.h"
#include "sampling/rules/pipeline.h"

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

// The later launches of a step read requests and logits before their own wait, so each launch must
// pass on what it sees of earlier work, with a fence. One block's fence is enough. That is the work
// of an extra block at the end of the grid's first row, so that no strip waits for it. Returns
// false in the grid's last column.
SAMEDRAW_DEVICE bool start_strips() {
  if (blockIdx.x + 1 < gridDim.x) {
    let_next_launch_start();
    return true;
  }
  if (blockIdx.y > 0) return false;
  release_to_next_launch();
  // So that the next launch, in waiting for this one, waits for the summaries too.
  wait_for_previous_launch();
  return false;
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

// A warp for each strip of each row, so that even one row is spread over the GPU. A job with no
// entries has only its logits and their vocabulary's size.
template <DType kType, bool kRegular>
static __global__ void __launch_bounds__(kSummaryThreads, kSummaryBlocksPerMultiprocessor)
    summary_kernel(const __grid_constant__ StepJob job, int first_row, const Workspace* workspace,
                   SummarizedShards shards) {
  // The wait must come first. `entry_kernel` reads its requests before its own wait, so all earlier
  // work must have ended when it starts.
  wait_for_previous_launch();
  if (!start_strips()) return;
  const int vocab_size = job.slots.vocab_size;
  const int index = static_cast<int>(blockIdx.x) * kSummaryWarps + warp_index();
  if (index >= strips_for(vocab_size)) return;
  // This load is in flight with those below. The index is always 0: without it, ptxas would wait
  // here to move the result to uniform registers.
  const Slices<std::byte> summaries = workspace[threadIdx.y].summaries;
  const int row = first_row + static_cast<int>(blockIdx.y);
  Strip<kType, kRegular> strip(Logits{job.logits.data, kType, 0, job.logits.stride}.row(row),
                               vocab_size, index);
  const int entry_index = job.entries != nullptr ? entry_of_row(job, row) : 0;
  const Entry entry = job.entries != nullptr ? job.entries[entry_index] : Entry{};
  Plan plan = entry.plan;
  if (shards.entries != nullptr)
    plan = shard_summary_plan(plan, shards.entries[entry_index].plan, shards.first_id);
  const RowSummary summary(summaries[blockIdx.y], vocab_size);
  const Slot* slot = job.slots.slots + greater(entry.slot, 0);
  SummarizedEdits edits{};
  if (job.grammar.data != nullptr || plan.masked || plan.lowers_prompt) [[unlikely]] {
    const int word = shards.first_id / 32;
    edits = {reinterpret_cast<const std::uint32_t*>(job.grammar.row(row)),
             plan.masked ? slot->allowed + word : nullptr,
             plan.lowers_prompt ? slot->penalties.prompt + word : nullptr,
             plan.lowers_prompt ? slot->penalties.repetition : 1};
  }
  if (plan.wide_draw) {
    const auto drafts = static_cast<std::uint32_t>(row - entry.place.row);
    strip.write_noise(Noise(slot->seed, position_of(*slot, job.slots.states[entry.slot]) + drafts),
                      summary, shards.first_id);
  }
  strip.write_maxima(edits, plan, summary);
  if (index == 0 && lane_index() < kSharedTotals) summary.partial_results().clear(lane_index());
}

// Writes the tiles' noise for the rows that have `Plan::wide_marked_draw`, with a warp for each
// strip. Each block first searches the history for the row's context, which decides whose noise
// that is. It follows `summary_kernel`, and needs nothing of that one's, so the two run side by
// side.
static __global__ void __launch_bounds__(kThreads)
    watermark_kernel(const __grid_constant__ StepJob job, int first_row,
                     const Workspace* workspace) {
  if (!start_strips()) return;
  const int row = first_row + static_cast<int>(blockIdx.y);
  const int index = entry_of_row(job, row);
  if (const Entry& entry = job.entries[index]; entry.plan.wide_marked_draw) {
    const Slot& slot = job.slots.slots[entry.slot];
    const SlotState& state = job.slots.states[entry.slot];
    IdSpan ahead;
    if (row > entry.place.row) ahead = IdSpan(job.drafts_of(index), row - entry.place.row);
    const RowSummary summary(workspace->summaries[blockIdx.y], job.slots.vocab_size);
    const int strip = static_cast<int>(blockIdx.x) * kWarps + warp_index();
    const auto write = [&](const auto& noise) {
      if (strip < strips_for(job.slots.vocab_size)) StripTokens(strip).write_noise(noise, summary);
    };
    Block team;
    if (const MarkedRow marked(team, slot, state.length, ahead); marked.is_marked()) {
      marked.with_noise(write);
    } else {
      write(Noise(slot.seed, position_of(slot, state) + size_of(ahead)));
    }
  }
}

// Sums the mass of the rows that have `Plan::raw_total`, with a warp for each strip. It follows the
// two kernels above.
template <DType kType, bool kRegular>
static __global__ void __launch_bounds__(kSummaryThreads)
    total_kernel(const __grid_constant__ StepJob job, int first_row, const Workspace* workspace) {
  if (!start_strips()) return;
  const int vocab_size = job.slots.vocab_size;
  const int index = static_cast<int>(blockIdx.x) * kSummaryWarps + warp_index();
  const int row = first_row + static_cast<int>(blockIdx.y);
  const Plan plan = job.entries[entry_of_row(job, row)].plan;
  const RowSummary summary(workspace->summaries[blockIdx.y], vocab_size);
  if (plan.raw_total && index < strips_for(vocab_size)) {
    Strip<kType, kRegular> strip(Logits{job.logits.data, kType, 0, job.logits.stride}.row(row),
                                 vocab_size, index);
    wait_for_previous_launch();
    strip.add_to_total(plan.entropy, summary);
  }
}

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

// What a launch of `entry_kernel` covers.
struct Launch {
  RowRange rows;
  int parts;  // blocks for each row
  int vocab_size;
  const Workspace* workspace;
};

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

// The grid is rows by ranges of columns.
template <DType kType>
static __global__ void __launch_bounds__(kThreads)
    gradient_kernel(const __grid_constant__ GradientJob job) {
  GradientTeam team;
  const int begin = static_cast<int>(blockIdx.y) * kGradientColumns;
  write_gradient(team, job, kType, static_cast<int>(blockIdx.x),
                 {begin, begin + lesser(kGradientColumns, job.columns - begin)});
}

// For the jobs that read no logits, such as those that change histories.
template <class Job>
static __global__ void __launch_bounds__(kThreads, 1)
    history_kernel(const __grid_constant__ Job job) {
  Block team;
  Block::start();
  run_entry(team, job, static_cast<int>(blockIdx.x));
}

template <class Unit>
SAMEDRAW_DEVICE void copy_units(const Copy& copy) {
  const auto width = static_cast<int>(copy.bytes / sizeof(Unit));
  Block::share(width * static_cast<int>(copy.rows), [&](int i) {
    const auto* from = reinterpret_cast<const Unit*>(static_cast<const char*>(copy.from) +
                                                     i / width * copy.from_pitch);
    auto* to = reinterpret_cast<Unit*>(static_cast<char*>(copy.to) + i / width * copy.to_pitch);
    to[i % width] = __ldg(from + i % width);
  });
}

// A block for each copy, in the widest unit that its addresses allow.
static __global__ void __launch_bounds__(kThreads) copy_kernel(const Copy* copies) {
  const Copy copy = copies[blockIdx.x];
  const std::size_t bits = reinterpret_cast<std::uintptr_t>(copy.to) | copy.to_pitch |
                           reinterpret_cast<std::uintptr_t>(copy.from) | copy.from_pitch |
                           copy.bytes;
  if (bits % 16 == 0) return copy_units<uint4>(copy);
  if (bits % 4 == 0) return copy_units<std::uint32_t>(copy);
  if (bits % 2 == 0) return copy_units<std::uint16_t>(copy);
  copy_units<std::uint8_t>(copy);
}

static __global__ void fill_kernel(std::uint32_t* to, std::uint32_t word, std::size_t words) {
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < words; i += stride) {
    to[i] = word;
  }
}

}  // namespace samedraw::cuda
