// The launches that read whole rows, with a warp for each strip.
#include "sampling/cuda/first_read/summary.h"
#include "sampling/cuda/kernels/kernels.h"

namespace samedraw::cuda {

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

template <DType kType>
static StripKernels strip_kernels_for(bool regular) {
  if (regular) return {summary_kernel<kType, true>, total_kernel<kType, true>, watermark_kernel};
  return {summary_kernel<kType, false>, total_kernel<kType, false>, watermark_kernel};
}

StripKernels strip_kernels_for(DType dtype, bool regular) {
  if (dtype == DType::float32) return strip_kernels_for<DType::float32>(regular);
  if (dtype == DType::float16) return strip_kernels_for<DType::float16>(regular);
  return strip_kernels_for<DType::bfloat16>(regular);
}

}  // namespace samedraw::cuda
