// The only file that nvcc compiles.
#include "sampling/cuda/launch.h"

#include <algorithm>

#include "sampling/cuda/kernels.h"
#include "sampling/cuda/status.h"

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

template <class Job>
void launch_entries(const Job& job, int num_entries, int vocab_size, const Workspace* workspace,
                    const KernelLimits& limits, cudaStream_t stream) {
  if (num_entries == 0) return;
  const bool spread = job.logits.rows <= limits.spread_rows;
  if (spread) {
    const dim3 blocks(
        static_cast<unsigned>((strips_for(vocab_size) + kSummaryWarps - 1) / kSummaryWarps),
        static_cast<unsigned>(job.logits.rows));
    const cudaLaunchConfig_t config = configure(blocks, kSummaryThreads, 0, stream);
    check(cudaLaunchKernelEx(&config, summary_kernel, job.logits, vocab_size, workspace),
          "launch the summary kernel");
  }
  const dim3 blocks(static_cast<unsigned>(std::min(num_entries, limits.blocks)));
  cudaLaunchConfig_t config = configure(blocks, kThreads, sizeof(TeamMemory), stream);
  // The summary launch starts after all earlier work has ended, so only its own results are early.
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &overlap;
  config.numAttrs = spread && limits.overlap ? 1 : 0;
  check(cudaLaunchKernelEx(&config, entry_kernel<Job>, job, num_entries, vocab_size, spread,
                           workspace),
        "launch the sampling kernel");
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

}  // namespace

KernelLimits load_kernels(int multiprocessors) {
  load(summary_kernel);
  load(update_kernel);
  load(copy_kernel);
  load(fill_kernel);
  load(entry_kernel<ScoreJob>, sizeof(TeamMemory));
  const cudaFuncAttributes step = load(entry_kernel<StepJob>, sizeof(TeamMemory));
  // Code for an older architecture has no wait in it, whatever device it runs on. Graphs can hold
  // overlapping launches since CUDA 12.3.
  return {multiprocessors, 4 * multiprocessors, step.ptxVersion >= 90 && CUDART_VERSION >= 12030};
}

void launch(const StepJob& job, const Workspace* workspace, const KernelLimits& limits,
            cudaStream_t stream) {
  launch_entries(job, job.num_entries, job.slots.vocab_size, workspace, limits, stream);
}

void launch(const ScoreJob& job, const Workspace* workspace, const KernelLimits& limits,
            cudaStream_t stream) {
  launch_entries(job, static_cast<int>(job.logits.rows), job.vocab_size, workspace, limits, stream);
}

void launch(const UpdateJob& job, cudaStream_t stream) {
  if (job.num_entries == 0) return;
  const cudaLaunchConfig_t config = configure(dim3(static_cast<unsigned>(job.num_entries)),
                                              kThreads, sizeof(BlockMemory), stream);
  check(cudaLaunchKernelEx(&config, update_kernel, job), "launch the history kernel");
}

void launch_copies(const Copy* copies, std::size_t count, cudaStream_t stream) {
  const cudaLaunchConfig_t config =
      configure(dim3(static_cast<unsigned>(count)), kThreads, 0, stream);
  check(cudaLaunchKernelEx(&config, copy_kernel, copies), "launch the copy kernel");
}

void launch_fill(void* to, std::uint32_t word, std::size_t words, cudaStream_t stream) {
  if (words == 0) return;
  const auto blocks =
      static_cast<unsigned>(std::min<std::size_t>(words / (4 * kThreads) + 1, 1024));
  const cudaLaunchConfig_t config = configure(dim3(blocks), kThreads, 0, stream);
  check(cudaLaunchKernelEx(&config, fill_kernel, static_cast<std::uint32_t*>(to), word, words),
        "launch the fill kernel");
}

}  // namespace samedraw::cuda
