#include "sampling/cuda/queue.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "sampling/cuda/status.h"
#include "sampling/errors.h"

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

// A garbage collector can get here while the queue's stream is being captured, when freeing on that
// stream would spoil the graph.
bool Queue::release_unused() noexcept {
  try {
    const DeviceScope scope(gpu_.index);
    const BesideCapture beside;
    const std::lock_guard lock(mutex_);
    if (started_ && is_capturing(latest_)) return false;
    for (; !dropped_.empty(); dropped_.pop_back()) cudaFreeAsync(dropped_.back(), latest_);
    if (chunk_.data != nullptr) gpu_.staging.give_back(std::exchange(chunk_, {}), latest_);
    return true;
  } catch (const std::runtime_error&) {
    return false;  // CUDA has failed or shut down, and its memory has gone with it
  }
}

void Queue::retire(Queue* queue) noexcept {
  Retired& retired = retired_queues();
  const std::lock_guard lock(retired.mutex);
  retired.waiting.push_back(queue);
  std::erase_if(retired.waiting, [](Queue* old) {
    if (!old->release_unused()) return false;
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
  const std::lock_guard lock(mutex_);
  if (capturing()) {
    if (uncapturable == nullptr) return wanted_;
    refuse("cannot ", uncapturable,
           " while a CUDA graph is being captured. Capture only `run`, after running it once in "
           "the same way");
  }
  if (started_ && latest_ != wanted_) {
    if (is_capturing(latest_))
      refuse("cannot change streams while the previous one is being captured");
    if (handover_ == nullptr) {
      check(cudaEventCreateWithFlags(&handover_, cudaEventDisableTiming), "create an event");
    }
    check(cudaEventRecord(handover_, latest_), "record the end of the previous stream");
    check(cudaStreamWaitEvent(wanted_, handover_), "order the stream after the previous one");
  }
  latest_ = wanted_;
  started_ = true;
  if (!dropped_.empty()) {
    const BesideCapture beside;
    for (; !dropped_.empty(); dropped_.pop_back()) {
      check(cudaFreeAsync(dropped_.back(), latest_), "free memory");
    }
  }
  return latest_;
}

Buffer Queue::allocate(std::size_t bytes) {
  cudaStream_t stream = catch_up("allocate memory");
  const BesideCapture beside;
  void* block = nullptr;
  const cudaError_t status =
      cudaMallocFromPoolAsync(&block, std::max<std::size_t>(bytes, 1), gpu_.pool, stream);
  if (status != cudaSuccess)
    check(status, concat("allocate ", bytes, " bytes on cuda:", gpu_.index).c_str());
  return {static_cast<std::byte*>(block), [queue = shared_from_this()](std::byte* dropped) {
            const std::lock_guard lock(queue->mutex_);
            queue->dropped_.push_back(dropped);
          }};
}

void Queue::upload(void* to, const void* from, std::size_t bytes) {
  cudaStream_t stream = catch_up("upload");
  for (std::size_t done = 0; done < bytes;) {
    const std::size_t piece = std::min(bytes - done, Chunk::kBytes);
    if (chunk_.data == nullptr || chunk_used_ + piece > Chunk::kBytes) {
      const BesideCapture beside;
      if (chunk_.data != nullptr) gpu_.staging.give_back(std::exchange(chunk_, {}), stream);
      chunk_ = gpu_.staging.take();
      chunk_used_ = 0;
    }
    std::byte* staged = chunk_.data + chunk_used_;
    chunk_used_ += (piece + 63) / 64 * 64;
    std::memcpy(staged, static_cast<const std::byte*>(from) + done, piece);
    check(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, staged, piece, cudaMemcpyHostToDevice,
                          stream),
          "copy to the device");
    done += piece;
  }
}

void Queue::download(void* to, const void* from, std::size_t bytes) {
  if (bytes == 0) return;
  cudaStream_t stream = catch_up("read results");
  const BesideCapture beside;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "copy from the device");
  check(cudaStreamSynchronize(stream), "finish its work");
}

}  // namespace samedraw::cuda
