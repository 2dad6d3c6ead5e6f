#include "sampling/cuda/host/pinned_chunks.h"

#include <algorithm>

#include "sampling/cuda/host/status.h"

namespace samedraw::cuda {

Chunk PinnedChunks::take() {
  std::unique_lock lock(mutex_);
  auto free = std::find_if(returned_.begin(), returned_.end(), [](const Chunk& chunk) {
    const cudaError_t status = cudaEventQuery(chunk.read);
    if (status != cudaErrorNotReady) check(status, "look for a free pinned buffer");
    return status == cudaSuccess;
  });
  const bool all_busy = free == returned_.end();
  const bool must_wait = all_busy && returned_.size() >= kMaxInFlight;
  if (all_busy && !must_wait) grow();
  if (all_busy) free = returned_.begin();
  const Chunk chunk = *free;
  returned_.erase(free);
  lock.unlock();
  if (must_wait) check(cudaEventSynchronize(chunk.read), "wait for a pinned buffer");
  return chunk;
}

void PinnedChunks::give_back(Chunk chunk, cudaStream_t stream) noexcept {
  // Without the event there is no knowing when the chunk is free, so it is left out of use.
  if (cudaEventRecord(chunk.read, stream) != cudaSuccess) return;
  const std::lock_guard lock(mutex_);
  returned_.push_back(chunk);
}

void PinnedChunks::grow() {
  constexpr std::size_t kChunks = 8;
  void* slab = nullptr;
  check(cudaMallocHost(&slab, kChunks * Chunk::kBytes), "allocate pinned memory");
  for (std::size_t i = 0; i < kChunks; ++i) {
    Chunk chunk{static_cast<std::byte*>(slab) + i * Chunk::kBytes};
    check(cudaEventCreateWithFlags(&chunk.read, cudaEventDisableTiming), "create an event");
    returned_.push_front(chunk);
  }
}

}  // namespace samedraw::cuda
