// The kernels. No block ever waits for another in its own launch.
#pragma once

#include "sampling/cuda/fast_team.h"
#include "sampling/cuda/gradient_team.h"
#include "sampling/cuda/summary.h"
#include "sampling/device/backend.h"
#include "sampling/rules/pipeline.h"

namespace samedraw::cuda {

inline constexpr int kSummaryThreads = 128;
inline constexpr int kSummaryWarps = kSummaryThreads / kLanes;
// Two blocks of 256 threads with 128 registers each fill a multiprocessor.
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

// A warp for each strip of each row, so that even one row is spread over the GPU. A job with no
// entries has only its logits and their vocabulary's size.
template <DType kType, bool kRegular>
static __global__ void __launch_bounds__(kSummaryThreads)
    summary_kernel(const __grid_constant__ StepJob job, int first_row, const Workspace* workspace) {
  // The wait must come first. `entry_kernel` reads its requests before its own wait, so all earlier
  // work must have ended when it starts.
  wait_for_previous_launch();
  let_next_launch_start();
  const int vocab_size = job.slots.vocab_size;
  const int index = static_cast<int>(blockIdx.x) * kSummaryWarps + warp_index();
  if (index >= strips_for(vocab_size)) return;
  const Slices<std::byte> summaries = workspace->summaries;  // in flight with the loads below
  const int row = first_row + static_cast<int>(blockIdx.y);
  Strip<kType, kRegular> strip(Logits{job.logits.data, kType, 0, job.logits.stride}.row(row),
                               vocab_size, index);
  const Entry entry = job.entries != nullptr ? job.entries[entry_of_row(job, row)] : Entry{};
  const RowSummary summary(summaries[blockIdx.y], vocab_size);
  const Slot* slot = job.slots.slots + greater(entry.slot, 0);
  const std::uint32_t* allowed = entry.plan.masked ? slot->allowed : nullptr;
  if (entry.plan.wide_draw) {
    const auto drafts = static_cast<std::uint32_t>(row - entry.place.row);
    strip.write_noise(Noise(slot->seed, position_of(*slot, job.slots.states[entry.slot]) + drafts),
                      summary);
  }
  strip.write_maxima(reinterpret_cast<const std::uint32_t*>(job.grammar.row(row)), allowed,
                     entry.plan, summary);
  if (index == 0 && lane_index() < kSharedTotals) summary.partial_results().clear(lane_index());
}

// Writes the tiles' noise for the rows that have `Plan::wide_marked_draw`, with a warp for each
// strip. Each block first searches the history for the row's context, which decides whose noise
// that is. It follows `summary_kernel`, and needs nothing of that one's, so the two run side by
// side.
static __global__ void __launch_bounds__(kThreads)
    watermark_kernel(const __grid_constant__ StepJob job, int first_row,
                     const Workspace* workspace) {
  let_next_launch_start();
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
  // So that the next launch, in waiting for this one, waits for the summaries too.
  if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_previous_launch();
}

// Sums the mass of the rows that have `Plan::raw_total`, with a warp for each strip. It follows the
// two kernels above.
template <DType kType, bool kRegular>
static __global__ void __launch_bounds__(kSummaryThreads)
    total_kernel(const __grid_constant__ StepJob job, int first_row, const Workspace* workspace) {
  let_next_launch_start();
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
  if (blockIdx.x == 0 && blockIdx.y == 0) wait_for_previous_launch();  // as above
}

// Where a request's rows are independent, each is sampled by its own blocks, and the last row to be
// done verifies them all. Otherwise the blocks of the first row sample one after another.
SAMEDRAW_DEVICE bool has_parallel_rows(const Entry& entry) {
  return entry.num_drafts > 0 && entry.plan.independent_rows && entry.processed_row < 0;
}

// Samples the block's own row, unless the request has ended or an invalid draft comes before that
// row.
template <class Team>
SAMEDRAW_DEVICE Choice choose_own_row(Team& team, const StepJob& job) {
  const TeamMemory& memory = team_memory();
  const Entry& entry = memory.entry;
  const int row = memory.assignment.row - static_cast<int>(entry.place.row);
  if (!Request(team, memory.slot, memory.state).check_open()) return {};
  IdSpan ahead;
  if (row > 0) ahead = IdSpan(job.drafts_of(memory.assignment.entry), row);
  SAMEDRAW_NO_UNROLL
  for (const int id : ahead) {
    if (id < 0 || id >= job.slots.vocab_size) return {};  // no token will match it
  }
  if constexpr (Team::kGeneral) {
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

// All that `EntryStep` comes to for the token of a `Plan::untracked` request with no drafts. One
// thread does it with no barrier, from copies whose loads are in flight together.
SAMEDRAW_DEVICE void commit_untracked(const StepJob& job, const Choice& choice) {
  const TeamMemory& memory = team_memory();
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

// For the row that the block is assigned to. Returns false if the team gave up on it.
template <class Team>
SAMEDRAW_DEVICE bool sample_row(const StepJob& job) {
  Team team;
  const TeamMemory& memory = team_memory();
  const Entry& entry = memory.entry;
  if (Team::kGeneral && skip_if_no_rows(team, job, entry, memory.assignment.entry)) return true;
  Choice choice = choose_own_row(team, job);
  choice.token = uniform_in_warp(choice.token);
  const bool gave_up = Team::gave_up();
  if (!Team::kGeneral && (memory.assignment.commits_alone & !gave_up & (choice.token >= 0))) {
    if (thread_index() == 0) commit_untracked(job, choice);
    return true;
  }
  if (gave_up) return false;
  if (!Team::join() || (has_parallel_rows(entry) && !hand_over(choice, entry))) return true;
  EntryStep step(team, job, entry, memory.assignment.entry,
                 Request(team, memory.slot, memory.state));
  HandedOver handed_over;
  SAMEDRAW_NO_UNROLL
  while (step.wants_row()) {
    if (has_parallel_rows(entry)) {
      choice = handed_over.read(entry, step.verified());
    } else if (Team::kGeneral && step.verified() > 0) {
      choice = step.choose();
    }
    step.verify(choice);
  }
  step.commit();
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
  if (first_row < launch.rows.first || first_row >= launch.rows.first + launch.rows.owned) return;
  if (part >= parts || (row > first_row && !has_parallel_rows(entry))) return;
  const bool common = plan.common && ordinary && (entry.num_drafts == 0 || plan.independent_rows);
  BlockTeam::assign(job, *launch.workspace, job.entries + index,
                    {launch.vocab_size, launch.rows.first, row, index, part, parts,
                     plan.wide_draw || (kMarked && plan.wide_marked_draw),
                     plan.masked || job.grammar.data != nullptr, plan.estimated_total,
                     plan.raw_total && sums_raw_rows(job),
                     plan.untracked && entry.num_drafts == 0 && job.mode == StepMode::commit});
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
