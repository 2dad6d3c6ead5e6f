// What all backends on one device share.
#pragma once

#include <mutex>

#include "sampling/cuda/host/events.h"
#include "sampling/cuda/host/pinned_chunks.h"
#include "sampling/cuda/launch.h"

namespace samedraw::cuda {

struct Gpu {
  // Sets a device up at the first call, for the rest of the process. Throws if it is not there.
  static Gpu& open(int index);

  int index = 0;
  KernelLimits limits{};
  // Freed memory stays in the pool, so requests come and go without a call into the system.
  cudaMemPool_t pool = nullptr;
  PinnedChunks pinned;
  Events events;

  std::mutex check_mutex;
  bool checked = false;  // against the CPU
};

}  // namespace samedraw::cuda
