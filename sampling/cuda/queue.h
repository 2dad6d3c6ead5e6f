// One backend's work, kept in order across whichever streams the caller gives it, and the memory
// whose lifetime follows that order.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "sampling/backend.h"
#include "sampling/cuda/gpu.h"

namespace samedraw::cuda {

// Buffers share ownership of their queue. Any thread may drop one, or `download`. The other calls
// are for one thread at a time, with the device current.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  static std::shared_ptr<Queue> create(Gpu& gpu);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  void set_stream(cudaStream_t stream);
  [[nodiscard]] bool capturing() const;
  // The stream for a launch, which may be captured.
  cudaStream_t stream() { return catch_up(nullptr); }

  Buffer allocate(std::size_t bytes);
  void upload(void* to, const void* from, std::size_t bytes);
  void download(void* to, const void* from, std::size_t bytes);
  // Frees dropped buffers and returns the staging memory. False if that has to wait.
  bool release_unused() noexcept;

 private:
  explicit Queue(Gpu& gpu);
  ~Queue();
  static void retire(Queue* queue) noexcept;

  // The wanted stream, ordered after all earlier work unless it is being captured. A call that a
  // graph cannot replay gives its name, for the error.
  cudaStream_t catch_up(const char* uncapturable);

  Gpu& gpu_;
  Chunk chunk_;
  std::size_t chunk_used_ = 0;

  std::mutex mutex_;  // for all below
  cudaStream_t wanted_ = nullptr;
  cudaEvent_t handover_ = nullptr;
  // All work so far, captures aside, is ordered before the end of this stream.
  cudaStream_t latest_ = nullptr;
  bool started_ = false;
  // Dropping a buffer calls nothing, since it may happen on any thread or during a capture.
  std::vector<void*> dropped_;
};

}  // namespace samedraw::cuda
