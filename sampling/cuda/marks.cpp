#include "sampling/cuda/marks.h"

#include "sampling/cuda/status.h"

namespace samedraw::cuda {

Mark Marks::record(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (reader_ == nullptr) {
      const BesideCapture beside;
      check(cudaStreamCreateWithFlags(&reader_, cudaStreamNonBlocking), "create a stream");
    }
    if (unused_.empty()) {
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    } else {
      event = unused_.back();
      unused_.pop_back();
    }
  }
  Mark mark(event, [this](cudaEvent_t dropped) {
    const std::lock_guard lock(mutex_);
    unused_.push_back(dropped);
  });
  check(cudaEventRecord(event, stream), "record an event");
  return mark;
}

void Marks::download(const Mark& mark, void* to, const void* from, std::size_t bytes) {
  const BesideCapture beside;
  check(cudaEventSynchronize(static_cast<cudaEvent_t>(mark.get())), "finish its work");
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, reader_), "copy from the device");
  check(cudaStreamSynchronize(reader_), "finish a copy");
}

}  // namespace samedraw::cuda
