// Pinned host memory for uploads, shared by all of a device's backends since it is slow to get.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <deque>
#include <mutex>

namespace samedraw::cuda {

struct Chunk {
  static constexpr std::size_t kBytes = 256 << 10;
  std::byte* data = nullptr;
  cudaEvent_t read = nullptr;  // passes once the device has no more use for `data`
};

// Chunks last as long as the process. Calls are for the current device, and for any thread.
class PinnedChunks {
 public:
  // With this many in the device's hands, the host waits for one instead of making more.
  static constexpr std::size_t kMaxInFlight = 256;

  // A chunk that no queued copy reads.
  Chunk take();
  // Returns a chunk whose copies are all ordered before the present end of `stream`.
  void give_back(Chunk chunk, cudaStream_t stream) noexcept;

 private:
  void grow();

  std::mutex mutex_;
  std::deque<Chunk> returned_;  // oldest first
};

}  // namespace samedraw::cuda
