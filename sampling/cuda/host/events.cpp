#include "sampling/cuda/host/events.h"

#include "sampling/cuda/host/status.h"

namespace samedraw::cuda {
namespace {

struct Point {
  cudaEvent_t handle;
  cudaStream_t stream;
};

const Point& point_of(const Event& event) { return *static_cast<const Point*>(event.get()); }

}  // namespace

Event Events::record(cudaStream_t stream) {
  cudaEvent_t handle = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (reader_ == nullptr) {
      const RelaxedCaptureScope relaxed;
      check(cudaStreamCreateWithFlags(&reader_, cudaStreamNonBlocking), "create a stream");
    }
    if (unused_.empty()) {
      check(cudaEventCreateWithFlags(&handle, cudaEventDisableTiming), "create an event");
    } else {
      handle = unused_.back();
      unused_.pop_back();
    }
  }
  Event event(new Point{handle, stream}, [this](Point* dropped) {
    const std::unique_ptr<Point> owner(dropped);
    const std::lock_guard lock(mutex_);
    unused_.push_back(dropped->handle);
  });
  check(cudaEventRecord(handle, stream), "record an event");
  return event;
}

void Events::download(const Event& event, void* to, const void* from, std::size_t bytes) {
  const RelaxedCaptureScope relaxed;
  check(cudaEventSynchronize(point_of(event).handle), "finish its work");
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, reader_), "copy from the device");
  check(cudaStreamSynchronize(reader_), "finish a copy");
}

cudaStream_t Events::stream_of(const Event& event) { return point_of(event).stream; }

void Events::wait(cudaStream_t stream, const Event& event) {
  if (stream == stream_of(event)) return;
  check(cudaStreamWaitEvent(stream, point_of(event).handle), "order one stream after another");
}

}  // namespace samedraw::cuda
