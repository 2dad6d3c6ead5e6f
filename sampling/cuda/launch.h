// The host's side of the kernels. Each call acts on the current device.
#pragma once

#include <cuda_runtime.h>

#include "samedraw/limits.h"
#include "sampling/cuda/workspace.h"
#include "sampling/device/backend.h"

namespace samedraw::cuda {

// The most rows that one series of launches covers, and so the most that have summaries at once.
inline constexpr int kLaunchRows = 2048;
static_assert(kLaunchRows > kMaxDrafts, "an entry's rows are in one launch");

struct KernelLimits {
  // How many blocks that sample can run at once.
  int blocks;
  int multiprocessors;
  // Whether a launch may start before the one ahead of it has ended.
  bool overlap;
};

// Lays the scratch memory for `needs` out from `base`, which may be null, and returns its size.
std::size_t lay_out(const ScratchNeeds& needs, const KernelLimits& limits, std::byte* base,
                    Workspace& workspace);

// Readies the kernels, and throws if they were not built for this device.
KernelLimits load_kernels(int multiprocessors);

void launch(const StepJob& job, const Workspace* workspace, const KernelLimits& limits,
            cudaStream_t stream);
void launch(const ScoreJob& job, const Workspace* workspace, const KernelLimits& limits,
            cudaStream_t stream);
void launch(const ScoreMergeJob& job, cudaStream_t stream);
void launch(const GradientJob& job, cudaStream_t stream);
void launch(const ShardJob& job, const Workspace* workspace, const KernelLimits& limits,
            cudaStream_t stream);
void launch(const AppendJob& job, cudaStream_t stream);
void launch(const TruncateJob& job, cudaStream_t stream);
void launch(const DraftJob& job, cudaStream_t stream);
// A block for each of `copies`, which are on the device.
void launch_copies(const Copy* copies, std::size_t count, cudaStream_t stream);
void launch_fill(void* to, std::uint32_t word, std::size_t words, cudaStream_t stream);

}  // namespace samedraw::cuda
