#include "sampling/cuda/launch.h"

#include <algorithm>

#include "sampling/cuda/host/status.h"
#include "sampling/cuda/kernels/kernels.h"
#include "sampling/cuda/teams/gradient_team.h"
#include "sampling/cuda/teams/shard_teams.h"
#include "sampling/support/block_layout.h"

namespace samedraw::cuda {
namespace {

cudaLaunchConfig_t configure(dim3 blocks, unsigned threads, std::size_t shared_bytes,
                             cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  return config;
}

template <class... Params, class... Args>
void launch_overlapping(void (*kernel)(Params...), cudaLaunchConfig_t config,
                        const KernelLimits& limits, const char* action, const Args&... args) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &overlap;
  config.numAttrs = limits.overlap ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, args...), action);
}

// The strips of each row, and the extra column of `start_strips`.
dim3 strip_grid(const StripKernels& strips, int vocab_size, int warps_per_block, int rows) {
  const int warps = strips_for(vocab_size) * strips.warps_per_strip;
  return {static_cast<unsigned>(divide_up(warps, warps_per_block) + 1),
          static_cast<unsigned>(rows)};
}

StripKernels strip_kernels_of(const Logits& logits, int vocab_size) {
  constexpr int kFewRows = 4;
  const bool regular = is_regular(logits.data, vocab_size) &&
                       (logits.rows == 1 || is_regular(logits.row(1), vocab_size));
  return strip_kernels_for(logits.dtype, regular, logits.rows <= kFewRows);
}

// Calls launch(rows) for each series of launches. One entry has at most `entry_rows` rows.
template <class F>
void for_each_series(std::int64_t num_rows, int entry_rows, F launch) {
  const auto total = static_cast<int>(num_rows);
  for (RowRange rows{}; rows.first < total; rows.first += rows.owned) {
    rows.count = std::min(total - rows.first, kLaunchRows);
    rows.owned = rows.first + rows.count == total ? rows.count : rows.count - entry_rows + 1;
    launch(rows);
  }
}

int blocks_per_row(const RowRange& rows, const KernelLimits& limits) {
  return std::clamp(limits.blocks / rows.count, 1, kMostBlocksPerRow);
}

FirstRead first_read_of(const StepJob& job, const Workspace* workspace) {
  return {job.logits, job.slots, workspace, 0, job.entries, entries_by_row(job), job.grammar};
}

// Launches `kernel`, which is one of `strips`, on some rows.
void launch_read(void (*kernel)(FirstRead), const StripKernels& strips, FirstRead read,
                 const RowRange& rows, const KernelLimits& limits, cudaStream_t stream) {
  read.first_row = rows.first;
  read.shares_rows = blocks_per_row(rows, limits) > 1;
  const dim3 grid = strip_grid(strips, read.slots.vocab_size, kSummaryWarps, rows.count);
  launch_overlapping(kernel, configure(grid, kSummaryThreads, sizeof(StripMemory), stream), limits,
                     "launch a kernel that reads the logits", read);
}

template <class Job>
void launch_rows(RowKernel<Job> kernel, const Job& job, const Launch& launch,
                 std::size_t shared_bytes, const KernelLimits& limits, cudaStream_t stream) {
  const dim3 blocks(std::min(launch.rows.count, limits.blocks), launch.parts);
  launch_overlapping(kernel, configure(blocks, kThreads, shared_bytes, stream), limits,
                     "launch the sampling kernel", job, launch);
}

template <class Job>
void launch_entries(void (*kernel)(Job), const Job& job, cudaStream_t stream) {
  if (job.num_entries == 0) return;
  const cudaLaunchConfig_t config = configure(dim3(static_cast<unsigned>(job.num_entries)),
                                              kThreads, sizeof(BlockMemory), stream);
  check(cudaLaunchKernelEx(&config, kernel, job), "launch the history kernel");
}

// Asking about a kernel loads it, which would otherwise wait for its first launch.
template <class Kernel>
cudaFuncAttributes load(Kernel* kernel, int shared_bytes = 0) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "load samedraw's kernels");
  if (shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "give the kernels their shared memory");
  }
  return attributes;
}

template <class... Kernels>
void load_all(Kernels*... kernels) {
  (load(kernels), ...);
}

}  // namespace

KernelLimits load_kernels(int multiprocessors) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    for (const bool regular : {false, true}) {
      for (const bool few_rows : {false, true}) {
        const StripKernels strips = strip_kernels_for(dtype, regular, few_rows);
        load_all(strips.summary, strips.total, strips.watermark);
      }
    }
  }
  const auto [gradient, merge_scores, append, truncate, drafts, copy, fill] = other_kernels();
  load_all(gradient[0], gradient[1], gradient[2], merge_scores, append, truncate, drafts, copy,
           fill);
  for (const ShardPhase phase : {ShardPhase::offer, ShardPhase::sum, ShardPhase::finish}) {
    load(shard_kernel_for(phase), sizeof(ShardMemory));
    load(small_shard_kernel_for(phase), sizeof(ShardMemory));
  }
  load(score_kernel(), sizeof(TeamMemory));
  load(marked_step_kernel(), sizeof(TeamMemory));
  load(small_step_kernel(), sizeof(TeamMemory));
  const cudaFuncAttributes step = load(step_kernel(), sizeof(TeamMemory));
  int resident = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
            &resident, step_kernel(), kThreads, sizeof(TeamMemory), cudaOccupancyDefault),
        "find how many blocks run at once");
  // Code for an older architecture has no wait in it, whatever device it runs on. Graphs can hold
  // overlapping launches since CUDA 12.3.
  return {std::clamp(resident, 1, kBlocksPerMultiprocessor) * multiprocessors, multiprocessors,
          step.ptxVersion >= 90 && CUDART_VERSION >= 12030};
}

std::size_t lay_out(const ScratchNeeds& needs, const KernelLimits& limits, std::byte* base,
                    Workspace& workspace) {
  constexpr std::size_t kCacheLine = 128;  // no two slices share one
  BlockLayout block(base, kCacheLine);
  const auto place = [&]<class T>(Slices<T>& slices, std::size_t count, std::size_t copies) {
    block.place(slices.data, count, copies);
    slices.stride = static_cast<std::uint32_t>(block.bytes_for<T>(count) / sizeof(T));
  };
  const std::int64_t rows = std::min<std::int64_t>(needs.rows, kLaunchRows);
  const std::int64_t blocks = std::min<std::int64_t>(rows * kMostBlocksPerRow, limits.blocks);
  place(workspace.summaries, RowSummary::bytes(needs.vocab_size), rows);
  place(workspace.mass_bins, kMassBins, std::min<std::int64_t>(rows, limits.blocks / 2));
  place_scratch(needs, tiles_for(needs.vocab_size), workspace,
                [&](auto& slices, std::size_t count) { place(slices, count, blocks); });
  return block.bytes();
}

void launch(const StepJob& job, const Workspace* workspace, const KernelLimits& limits,
            cudaStream_t stream) {
  const int vocab_size = job.slots.vocab_size;
  const StripKernels strips = strip_kernels_of(job.logits, vocab_size);
  const FirstRead read = first_read_of(job, workspace);
  for_each_series(job.logits.rows, job.outcomes.max_tokens, [&](const RowRange& rows) {
    launch_read(strips.summary, strips, read, rows, limits, stream);
    if (job.wide_marked && job.mode != StepMode::edit) {
      const dim3 grid = strip_grid(strips, vocab_size, kWarps, rows.count);
      launch_overlapping(strips.watermark, configure(grid, kThreads, sizeof(BlockMemory), stream),
                         limits, "launch the watermark kernel", job, rows.first, workspace);
    }
    if (sums_raw_rows(job)) launch_read(strips.total, strips, read, rows, limits, stream);
    const bool small = !job.marked && rows.count <= limits.multiprocessors;
    KernelLimits own = limits;
    if (small) own.blocks = limits.multiprocessors;
    const auto unmarked = small ? small_step_kernel() : step_kernel();
    launch_rows(job.marked ? marked_step_kernel() : unmarked, job,
                {rows, blocks_per_row(rows, own), vocab_size, workspace}, sizeof(TeamMemory), own,
                stream);
  });
}

void launch(const ScoreJob& job, const Workspace* workspace, const KernelLimits& limits,
            cudaStream_t stream) {
  const StripKernels strips = strip_kernels_of(job.logits, job.vocab_size);
  const FirstRead read{job.logits, {nullptr, nullptr, job.vocab_size}, workspace};
  for_each_series(job.logits.rows, 1, [&](const RowRange& rows) {
    launch_read(strips.summary, strips, read, rows, limits, stream);
    launch_rows(score_kernel(), job,
                {rows, blocks_per_row(rows, limits), job.vocab_size, workspace}, sizeof(TeamMemory),
                limits, stream);
  });
}

void launch(const ShardJob& job, const Workspace* workspace, const KernelLimits& limits,
            cudaStream_t stream) {
  const StripKernels strips = strip_kernels_of(job.step.logits, job.width());
  FirstRead read = first_read_of(job.step, workspace);
  read.slots.vocab_size = job.width();
  read.shard_entries = job.entries;
  read.first_id = job.first_id(job.rank);
  const bool has_grammar = read.grammar.data != nullptr && starts_on_word(read.first_id);
  read.grammar.data = has_grammar ? read.grammar.data + read.first_id / 32 : nullptr;
  const bool reads = job.phase == ShardPhase::offer && job.width() > 0;
  for_each_series(job.step.logits.rows, job.step.outcomes.max_tokens, [&](const RowRange& rows) {
    if (reads) launch_read(strips.summary, strips, read, rows, limits, stream);
    const bool small = rows.count <= limits.multiprocessors;
    // Only the summary kernel has the fence that an early start needs.
    const KernelLimits own{small ? limits.multiprocessors : limits.blocks, limits.multiprocessors,
                           limits.overlap && reads};
    const int parts = job.phase == ShardPhase::sum ? blocks_per_row(rows, own) : 1;
    launch_rows(small ? small_shard_kernel_for(job.phase) : shard_kernel_for(job.phase), job,
                {rows, parts, job.width(), workspace}, sizeof(ShardMemory), own, stream);
  });
}

void launch(const GradientJob& job, cudaStream_t stream) {
  const dim3 blocks(static_cast<unsigned>(job.logits.rows),
                    static_cast<unsigned>(divide_up(job.columns, kGradientColumns)));
  const cudaLaunchConfig_t config = configure(blocks, kThreads, 0, stream);
  check(cudaLaunchKernelEx(&config, other_kernels().gradient.at(static_cast<int>(job.logits.dtype)),
                           job),
        "launch the gradient kernel");
}

void launch(const ScoreMergeJob& job, cudaStream_t stream) {
  launch_entries(other_kernels().merge_scores, job, stream);
}
void launch(const AppendJob& job, cudaStream_t stream) {
  launch_entries(other_kernels().append, job, stream);
}
void launch(const TruncateJob& job, cudaStream_t stream) {
  launch_entries(other_kernels().truncate, job, stream);
}
void launch(const DraftJob& job, cudaStream_t stream) {
  launch_entries(other_kernels().drafts, job, stream);
}

void launch_copies(const Copy* copies, std::size_t count, cudaStream_t stream) {
  const cudaLaunchConfig_t config =
      configure(dim3(static_cast<unsigned>(count)), kThreads, 0, stream);
  check(cudaLaunchKernelEx(&config, other_kernels().copy, copies), "launch the copy kernel");
}

void launch_fill(void* to, std::uint32_t word, std::size_t words, cudaStream_t stream) {
  if (words == 0) return;
  const auto blocks =
      static_cast<unsigned>(std::min<std::size_t>(words / (4 * kThreads) + 1, 1024));
  const cudaLaunchConfig_t config = configure(dim3(blocks), kThreads, 0, stream);
  check(cudaLaunchKernelEx(&config, other_kernels().fill, static_cast<std::uint32_t*>(to), word,
                           words),
        "launch the fill kernel");
}

}  // namespace samedraw::cuda
