#include "sampling/cuda/host/queue.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "sampling/cuda/host/status.h"
#include "sampling/support/refuse.h"

namespace samedraw::cuda {
namespace {

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t error = cudaStreamIsCapturing(stream, &status);
  // The default stream cannot be used while a stream that synchronises with it is being captured.
  if (error == cudaErrorStreamCaptureImplicit) {
    cudaGetLastError();
    return true;
  }
  check(error, "use the stream");
  return status != cudaStreamCaptureStatusNone;
}

struct Retired {
  std::mutex mutex;
  std::vector<Queue*> waiting;
};

// Never destroyed: buffers may be dropped during exit.
Retired& retired_queues() {
  static auto* retired = new Retired;
  return *retired;
}

}  // namespace

std::shared_ptr<Queue> Queue::create(Gpu& gpu) { return {new Queue(gpu), retire}; }

Queue::Queue(Gpu& gpu) : gpu_(gpu) {}

Queue::~Queue() {
  if (handover_ != nullptr) cudaEventDestroy(handover_);
}

void Queue::Owner::operator()(std::byte* /*data*/) {
  Allocation dropped = std::move(block);
  const auto elsewhere = [&](const Event& use) {
    return Events::stream_of(use) != dropped.lent_on;
  };
  const bool can_return_now = dropped.lent && !dropped.used_by_all_work &&
                              std::none_of(dropped.uses.begin(), dropped.uses.end(), elsewhere);
  if (can_return_now) return;
  const std::lock_guard lock(queue->mutex_);
  queue->dropped_.push_back(std::move(dropped));
}

void Queue::order_after_latest(cudaStream_t stream) {
  if (!started_ || stream == latest_) return;
  if (handover_ == nullptr) {
    check(cudaEventCreateWithFlags(&handover_, cudaEventDisableTiming), "create an event");
  }
  check(cudaEventRecord(handover_, latest_), "record the end of the previous stream");
  check(cudaStreamWaitEvent(stream, handover_), "order the stream after the previous one");
}

void Queue::free_dropped(Returns& returns) {
  if (dropped_.empty()) return;
  const RelaxedCaptureScope relaxed;
  for (auto next = dropped_.end(); next != dropped_.begin();) {
    --next;
    if (next->lent && is_capturing(next->lent_on)) continue;
    if (next->lent) returns.push_back(next->lent);
    const Allocation block = std::move(*next);
    next = dropped_.erase(next);
    cudaStream_t stream = block.lent ? block.lent_on : latest_;
    for (const Event& use : block.uses) Events::wait(stream, use);
    if (block.used_by_all_work) order_after_latest(stream);
    if (!block.lent) check(cudaFreeAsync(block.pooled, stream), "free memory");
  }
}

bool Queue::release_unused() noexcept {
  Returns returns;
  return release_unused(returns);
}

// A garbage collector can get here while the queue's stream is being captured, when freeing on that
// stream would spoil the graph.
bool Queue::release_unused(Returns& returns) noexcept {
  try {
    const DeviceScope scope(gpu_.index);
    const RelaxedCaptureScope relaxed;
    const std::lock_guard lock(mutex_);
    if (started_ && is_capturing(latest_)) return false;
    free_dropped(returns);
    if (chunk_.data != nullptr) gpu_.pinned.give_back(std::exchange(chunk_, {}), latest_);
    return dropped_.empty();
  } catch (const std::runtime_error&) {
    return false;  // CUDA has failed or shut down, and its memory has gone with it
  }
}

void Queue::retire(Queue* queue) noexcept {
  Returns returns;
  Retired& retired = retired_queues();
  const std::lock_guard lock(retired.mutex);
  retired.waiting.push_back(queue);
  std::erase_if(retired.waiting, [&](Queue* old) {
    if (!old->release_unused(returns)) return false;
    delete old;
    return true;
  });
}

void Queue::set_stream(cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  wanted_ = stream;
}

bool Queue::capturing() const { return is_capturing(wanted_); }

cudaStream_t Queue::catch_up(const char* uncapturable) {
  Returns returns;
  const std::lock_guard lock(mutex_);
  if (capturing()) {
    if (uncapturable == nullptr) return wanted_;
    refuse("cannot ", uncapturable,
           " while a CUDA graph is being captured. Capture only `run`, after running it once in "
           "the same way");
  }
  if (started_ && latest_ != wanted_ && is_capturing(latest_))
    refuse("cannot change streams while the previous one is being captured");
  order_after_latest(wanted_);
  latest_ = wanted_;
  started_ = true;
  free_dropped(returns);
  return latest_;
}

Buffer Queue::allocate(std::size_t bytes) {
  cudaStream_t stream = catch_up("allocate memory");
  const RelaxedCaptureScope relaxed;
  void* block = nullptr;
  const cudaError_t status =
      cudaMallocFromPoolAsync(&block, std::max<std::size_t>(bytes, 1), gpu_.pool, stream);
  if (status != cudaSuccess)
    check(status, concat("allocate ", bytes, " bytes on cuda:", gpu_.index).c_str());
  return {static_cast<std::byte*>(block), Owner{shared_from_this(), {.pooled = block}}};
}

Buffer Queue::allocate_from(const Allocator& allocator, std::size_t bytes) {
  cudaStream_t stream = catch_up("allocate memory");
  const Buffer memory = allocator(bytes);
  if (!memory || reinterpret_cast<std::uintptr_t>(memory.get()) % 16 != 0) {
    throw std::runtime_error(concat("the caller's allocator was asked for ", bytes,
                                    " bytes, and gave null or a block not aligned to 16 bytes"));
  }
  return {memory.get(),
          Owner{shared_from_this(), {.lent = memory, .lent_on = stream, .used_by_all_work = true}}};
}

Buffer Queue::adopt(Buffer memory) {
  if (!memory || std::get_deleter<Owner>(memory) != nullptr) return memory;
  std::byte* data = memory.get();
  return {data, Owner{shared_from_this(), {.lent = std::move(memory), .lent_on = wanted_}}};
}

Buffer Queue::original(const Buffer& buffer) {
  const Owner* owner = std::get_deleter<Owner>(buffer);
  return owner != nullptr && owner->block.lent ? owner->block.lent : buffer;
}

std::vector<Event> Queue::events_so_far() {
  const std::lock_guard lock(mutex_);
  std::vector<Event> events;
  if (started_) {
    if (is_capturing(latest_)) refuse("cannot read results while their stream is being captured");
    events.push_back(gpu_.events.record(latest_));
  }
  if ((!started_ || wanted_ != latest_) && !capturing())
    events.push_back(gpu_.events.record(wanted_));
  return events;
}

void Queue::wait_for(const Event& event) { Events::wait(catch_up("read results"), event); }

void Queue::record_use(const Buffer& buffer, const Event& done) {
  Owner* owner = std::get_deleter<Owner>(buffer);
  if (owner == nullptr || !done) return;
  const std::lock_guard lock(owner->queue->mutex_);
  std::erase_if(owner->block.uses, [&](const Event& use) {
    return Events::stream_of(use) == Events::stream_of(done);
  });
  owner->block.uses.push_back(done);
}

void Queue::wait_for_uses(const Buffer& buffer) {
  const Owner* owner = std::get_deleter<Owner>(buffer);
  if (owner == nullptr) return;
  cudaStream_t stream = catch_up("overwrite results");
  const std::lock_guard lock(owner->queue->mutex_);
  for (const Event& use : owner->block.uses) Events::wait(stream, use);
}

void Queue::upload(void* to, const void* from, std::size_t bytes) {
  cudaStream_t stream = catch_up("upload");
  for (std::size_t done = 0; done < bytes;) {
    const std::size_t piece = std::min(bytes - done, Chunk::kBytes);
    if (chunk_.data == nullptr || chunk_used_ + piece > Chunk::kBytes) {
      const RelaxedCaptureScope relaxed;
      if (chunk_.data != nullptr) gpu_.pinned.give_back(std::exchange(chunk_, {}), stream);
      chunk_ = gpu_.pinned.take();
      chunk_used_ = 0;
    }
    std::byte* pinned = chunk_.data + chunk_used_;
    chunk_used_ += (piece + 63) / 64 * 64;
    std::memcpy(pinned, static_cast<const std::byte*>(from) + done, piece);
    check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, pinned, piece, cudaMemcpyHostToDevice,
                          stream),
          "copy to the device");
    done += piece;
  }
}

void Queue::download(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  cudaStream_t stream = catch_up("read results");
  const RelaxedCaptureScope relaxed;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "copy from the device");
  check(cudaStreamSynchronize(stream), "finish its work");
}

}  // namespace samedraw::cuda
