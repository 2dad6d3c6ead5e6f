// The CUDA events of a device, and downloads that wait for one event and not for later work.
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <vector>

#include "sampling/device/backend.h"

namespace samedraw::cuda {

// Lasts as long as the process. Calls are for the current device, and for any thread.
class Events {
 public:
  // The present end of `stream`, which is not being captured.
  Event record(cudaStream_t stream);
  void download(const Event& event, void* to, const void* from, std::size_t bytes);

  // The stream that `event` is on.
  static cudaStream_t stream_of(const Event& event);
  // Orders the later work of `stream`, which is not being captured, after `event`.
  static void wait(cudaStream_t stream, const Event& event);

 private:
  std::mutex mutex_;
  // Events to reuse. Dropping an event makes no CUDA call, since it may happen on any thread or
  // during a capture.
  std::vector<cudaEvent_t> unused_;
  cudaStream_t reader_ = nullptr;  // holds nothing but copies that can start at once
};

}  // namespace samedraw::cuda
