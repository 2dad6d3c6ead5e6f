// One backend's work, kept in order across whichever streams the caller gives it, and the memory
// whose lifetime follows that order.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "sampling/cuda/host/gpu.h"
#include "sampling/device/backend.h"

namespace samedraw::cuda {

// Buffers share ownership of their queue. Any thread may drop one, `download`, take `events_so_far`
// or call what is static. The other calls are for one thread at a time, with the device current.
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
  // Takes memory from the caller's allocator, and keeps it safe for all of this queue's later work,
  // on any stream.
  Buffer allocate_from(const Allocator& allocator, std::size_t bytes);
  void upload(void* to, const void* from, std::size_t bytes);
  void download(void* to, const void* from, std::size_t bytes);
  // Frees dropped buffers and returns the pinned memory. False if that has to wait.
  bool release_unused() noexcept;

  // As in `Backend`.
  Buffer adopt(Buffer memory);
  static Buffer original(const Buffer& buffer);
  std::vector<Event> events_so_far();
  void wait_for(const Event& event);
  static void record_use(const Buffer& buffer, const Event& done);
  void wait_for_uses(const Buffer& buffer);

 private:
  // Freeing is stream-ordered, and the stream that frees must first wait for the others that use
  // the memory. Pooled memory is freed on the latest stream. Memory that the caller's allocator
  // lent is returned on the stream that it was taken on.
  struct Allocation {
    void* pooled = nullptr;
    Buffer lent = {};
    cudaStream_t lent_on = nullptr;
    bool used_by_all_work = false;
    std::vector<Event> uses = {};  // the last on each stream
  };
  // A buffer's deleter.
  struct Owner {
    std::shared_ptr<Queue> queue;
    Allocation block;
    void operator()(std::byte* data);
  };
  // Lent buffers that are done with. They are dropped with no lock held, since the caller's deleter
  // may take locks of its own, such as Python's.
  using Returns = std::vector<Buffer>;

  explicit Queue(Gpu& gpu);
  ~Queue();
  static void retire(Queue* queue) noexcept;

  // Returns the stream of `set_stream`, ordered after all earlier work unless it is being captured.
  // A call that a graph cannot capture passes its name in `uncapturable`, and is refused during a
  // capture.
  cudaStream_t catch_up(const char* uncapturable);
  bool release_unused(Returns& returns) noexcept;
  // These two need the mutex held, and `latest_` not to be captured.
  void order_after_latest(cudaStream_t stream);
  void free_dropped(Returns& returns);

  Gpu& gpu_;
  Chunk chunk_;
  std::size_t chunk_used_ = 0;

  std::mutex mutex_;  // for all below, and for the uses of this queue's blocks
  cudaStream_t wanted_ = nullptr;
  cudaEvent_t handover_ = nullptr;
  // All work so far, captures aside, is ordered before the end of this stream.
  cudaStream_t latest_ = nullptr;
  bool started_ = false;
  // Dropping a buffer makes no CUDA call, since it may happen on any thread or during a capture.
  std::vector<Allocation> dropped_;
};

}  // namespace samedraw::cuda
