// The launches that read whole rows, with a warp or a block for each strip.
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

// Reads each row once.
template <DType kType, bool kRegular, int kSegments>
static __global__ void __launch_bounds__(kSummaryThreads, kSummaryBlocksPerMultiprocessor)
    summary_kernel(const __grid_constant__ FirstRead read) {
  using OwnStrip = Strip<kType, kRegular, kSegments>;
  // The wait must come first. `entry_kernel` reads its requests before its own wait, so all earlier
  // work must have ended when it starts.
  wait_for_previous_launch();
  if (!start_strips()) return;
  const int index = static_cast<int>(blockIdx.x) * kSummaryWarps + warp_index();
  const int vocab_size = read.slots.vocab_size;
  const int warps = strips_for(vocab_size) * OwnStrip::kWarpsInStrip;
  if (OwnStrip::kWarpsInStrip == 1 && index >= warps) return;
  // These loads are in flight together. threadIdx.y is always 0: without it, ptxas would wait here
  // to move the result to uniform registers.
  const Slices<std::byte> summaries = read.workspace[threadIdx.y].summaries;
  const int row = read.first_row + static_cast<int>(blockIdx.y);
  const int entry_index = read.entry_of_row != nullptr ? read.entry_of_row[row] : row;
  const Entry entry = read.entries != nullptr ? read.entries[entry_index + threadIdx.y] : Entry{};
  OwnStrip strip(Logits{read.logits.data, kType, 0, read.logits.stride}.row(row), vocab_size,
                 index);
  const RowSummary summary(summaries[blockIdx.y], vocab_size);
  Plan plan = entry.plan;
  if (read.shard_entries != nullptr) [[unlikely]]
    plan = shard_summary_plan(plan, read.shard_entries[entry_index].plan, read.first_id);
  const bool edited = (read.grammar.data != nullptr) | plan.masked | plan.penalises_prompt;
  if (index == 0 && lane_index() < kSharedTotals) summary.partial_results().clear(lane_index());
  if (!(edited | plan.wide_draw | plan.raw_total | plan.estimated_total | plan.binned_total)) {
    strip.write_maxima(summary);
    return;
  }

  const Slot* slot = read.slots.slots + greater(entry.slot, 0);
  SummarizedEdits edits{};
  if (edited) {
    const int word = read.first_id / 32;
    edits = {reinterpret_cast<const std::uint32_t*>(read.grammar.row(row)),
             plan.masked ? slot->allowed + word : nullptr,
             plan.penalises_prompt ? slot->penalties.prompt + word : nullptr,
             plan.penalises_prompt ? slot->penalties.repetition : 1};
    strip.fetch_bitmaps(edits);
  }
  if (plan.wide_draw) {
    const auto drafts = static_cast<std::uint32_t>(row - entry.place.row);
    strip.write_noise(Noise(slot->seed, position_of(*slot, read.slots.states[entry.slot]) + drafts),
                      summary, read.first_id);
  }
  strip.write_rest(strip.write_maxima(summary), edits, plan, summary);
  if (plan.binned_total & read.shares_rows) [[unlikely]] {
    SAMEDRAW_NO_UNROLL
    for (int bin = index * kLanes + lane_index(); bin < kMassBins; bin += warps * kLanes)
      read.workspace->mass_bins[blockIdx.y][bin] = 0;
  }
}

// Writes the tiles' noise for the rows that have `Plan::wide_marked_draw`, with warps as in
// `summary_kernel`. Each block first searches the history for the row's context, which decides
// whose noise that is. It follows that kernel, and needs none of its results, so the two run side
// by side.
template <int kSegments>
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
    if (row > entry.place.row) ahead = IdSpan(job.drafts_of(entry, index), row - entry.place.row);
    const RowSummary summary(workspace->summaries[blockIdx.y], job.slots.vocab_size);
    const int warp = static_cast<int>(blockIdx.x) * kWarps + warp_index();
    const auto write = [&](const auto& noise) {
      if (warp < strips_for(job.slots.vocab_size) * StripTokens<kSegments>::kWarpsInStrip)
        StripTokens<kSegments>(warp).write_noise(noise, summary);
    };
    Block team;
    if (const MarkedRow marked(team, slot, state.length, ahead); marked.is_marked()) {
      marked.with_noise(write);
    } else {
      write(Noise(slot.seed, position_of(slot, state) + size_of(ahead)));
    }
  }
}

// Sums the mass of the rows that have `Plan::raw_total`. It follows the two kernels above.
template <DType kType, bool kRegular, int kSegments>
static __global__ void __launch_bounds__(kSummaryThreads)
    total_kernel(const __grid_constant__ FirstRead read) {
  using OwnStrip = Strip<kType, kRegular, kSegments>;
  if (!start_strips()) return;
  const int vocab_size = read.slots.vocab_size;
  const int index = static_cast<int>(blockIdx.x) * kSummaryWarps + warp_index();
  const int row = read.first_row + static_cast<int>(blockIdx.y);
  const RowSummary summary(read.workspace[threadIdx.y].summaries[blockIdx.y], vocab_size);
  const Plan plan = read.entries[read.entry_of_row != nullptr ? read.entry_of_row[row] : row].plan;
  if (!plan.raw_total || index >= strips_for(vocab_size) * OwnStrip::kWarpsInStrip) return;
  OwnStrip strip(Logits{read.logits.data, kType, 0, read.logits.stride}.row(row), vocab_size,
                 index);
  wait_for_previous_launch();
  strip.add_to_total(plan.entropy, summary);
}

template <DType kType, bool kRegular, int kSegments>
static StripKernels strip_kernels() {
  return {summary_kernel<kType, kRegular, kSegments>, total_kernel<kType, kRegular, kSegments>,
          watermark_kernel<kSegments>, StripTokens<kSegments>::kWarpsInStrip};
}

template <DType kType>
static StripKernels strip_kernels_for(bool regular, bool few_rows) {
  if (few_rows) return regular ? strip_kernels<kType, true, 1>() : strip_kernels<kType, false, 1>();
  return regular ? strip_kernels<kType, true, kStripSegments>()
                 : strip_kernels<kType, false, kStripSegments>();
}

StripKernels strip_kernels_for(DType dtype, bool regular, bool few_rows) {
  if (dtype == DType::float32) return strip_kernels_for<DType::float32>(regular, few_rows);
  if (dtype == DType::float16) return strip_kernels_for<DType::float16>(regular, few_rows);
  return strip_kernels_for<DType::bfloat16>(regular, few_rows);
}

}  // namespace samedraw::cuda
