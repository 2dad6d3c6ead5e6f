// The host's side of the kernels. Each call acts on the current device.
#pragma once

#include <cuda_runtime.h>

#include "sampling/backend.h"
#include "sampling/cuda/workspace.h"

namespace samedraw::cuda {

struct KernelLimits {
  // How many blocks that sample can run at once. Scratch memory is made for that many at most.
  int blocks;
  // Up to this many rows get a launch for their summaries. More keep the GPU busy as they are, and
  // each block reads its own.
  int spread_rows;
  // Whether the second launch may start before the first has ended.
  bool overlap;
};

// Readies the kernels, and throws if they were not built for this device.
KernelLimits load_kernels(int multiprocessors);

void launch(const StepJob& job, const Workspace* workspace, const KernelLimits& limits,
            cudaStream_t stream);
void launch(const ScoreJob& job, const Workspace* workspace, const KernelLimits& limits,
            cudaStream_t stream);
void launch(const UpdateJob& job, cudaStream_t stream);
// A block for each of `copies`, which are on the device.
void launch_copies(const Copy* copies, std::size_t count, cudaStream_t stream);
void launch_fill(void* to, std::uint32_t word, std::size_t words, cudaStream_t stream);

}  // namespace samedraw::cuda
