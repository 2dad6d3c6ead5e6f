// Streams, events, graphs and launches. Work waits in its stream until the host waits for it.
#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "device.h"
#include "scheduler.h"

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.
struct CUgraph_st {
  std::vector<std::function<void()>> work;
  bool broken = false;
};

struct CUstream_st {
  std::deque<std::function<void()>> queue;
  std::size_t done = 0;
  std::unique_ptr<CUgraph_st> capture;
  bool destroyed = false;

  [[nodiscard]] std::size_t queued() const { return done + queue.size(); }
};

struct CUevent_st {
  CUstream_st* stream = nullptr;
  std::size_t position = 0;
  bool captured = false;
};
// NOLINTEND(readability-identifier-naming)

namespace harness {
namespace {

// A kernel must ask for more.
constexpr std::size_t kPlainSharedBytes = 48 << 10;

struct Runtime {
  std::recursive_mutex mutex;
  Settings settings;
  Counters counters;
  std::string fault;
  std::map<std::pair<int, const void*>, std::size_t> shared_bytes;  // by device and kernel
  std::deque<CUstream_st> streams = std::deque<CUstream_st>(1);  // the first is the default stream
};

Runtime& runtime() {
  static auto* state = new Runtime;  // outlives static owners of device memory
  return *state;
}

thread_local int current_device = 0;
// As in CUDA, a thread has no context until it selects a device.
thread_local bool has_context = false;
std::array<char, 32> contexts;  // a device's context is the address of its element

int get_context(void** context) {
  *context = has_context ? &contexts.at(current_device) : nullptr;
  return 0;
}

int set_context(void* context) {
  has_context = context != nullptr;
  current_device =
      has_context ? static_cast<int>(static_cast<char*>(context) - contexts.data()) : 0;
  return 0;
}

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

CUstream_st& resolve(cudaStream_t stream) {
  return stream != nullptr ? *stream : runtime().streams.front();
}

void run_until(CUstream_st& stream, std::size_t position) {
  if (stream.done >= position) return;
  const DeviceAccess access;
  while (stream.done < position) {
    const std::function<void()> work = std::move(stream.queue.front());
    stream.queue.pop_front();
    if (runtime().fault.empty()) work();
    ++stream.done;
  }
}

cudaError_t break_capture(CUstream_st& stream, cudaError_t error) {
  stream.capture->broken = true;
  return error;
}

cudaError_t wait_for(CUstream_st& stream, std::size_t position) {
  if (const cudaError_t error = forbid_capture()) return error;
  ++counters().host_waits;
  run_until(stream, position);
  return device_status();
}

}  // namespace

Settings& settings() { return runtime().settings; }
Counters& counters() { return runtime().counters; }
std::string fault() { return runtime().fault; }

void reset() {
  const auto lock = lock_runtime();
  for (CUstream_st& stream : runtime().streams) {
    stream.capture.reset();
    run_until(stream, stream.queued());
  }
  runtime().fault.clear();
  runtime().settings = {};
  end_loans();
  set_context(nullptr);
}

std::unique_lock<std::recursive_mutex> lock_runtime() { return std::unique_lock(runtime().mutex); }

void set_fault(const std::string& what) {
  if (runtime().fault.empty()) runtime().fault = what;
}

cudaError_t device_status() {
  return runtime().fault.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  CUstream_st& target = resolve(stream);
  if (target.destroyed) return cudaErrorInvalidValue;
  if (target.capture) {
    target.capture->work.push_back(std::move(work));
  } else {
    target.queue.push_back(std::move(work));
  }
  return device_status();
}

cudaError_t forbid_capture() {
  if (capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (CUstream_st& stream : runtime().streams) {
    if (stream.capture) return break_capture(stream, cudaErrorStreamCaptureUnsupported);
  }
  return cudaSuccess;
}

cudaError_t describe_kernel(cudaFuncAttributes* attributes) {
  attributes->ptxVersion = 10 * settings().compute_major;
  return settings().compute_major >= 8 ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

cudaError_t allow_shared_memory(const void* kernel, int bytes) {
  const auto lock = lock_runtime();
  if (static_cast<std::size_t>(bytes) > kMaxSharedBytes) return cudaErrorInvalidValue;
  runtime().shared_bytes[{current_device, kernel}] = static_cast<std::size_t>(bytes);
  return cudaSuccess;
}

int blocks_that_fit(std::size_t shared_bytes) {
  constexpr std::size_t kReservedPerBlock = 1024;
  return static_cast<int>(settings().shared_bytes_per_multiprocessor /
                          (shared_bytes + kReservedPerBlock));
}

cudaError_t launch_grid(const cudaLaunchConfig_t& config, const void* kernel,
                        std::function<void()> grid) {
  const auto lock = lock_runtime();
  const dim3 blocks = config.gridDim;
  const dim3 threads = config.blockDim;
  if (blocks.x == 0 || blocks.y == 0 || blocks.z == 0 || blocks.x > 0x7fffffff ||
      blocks.y > 0xffff || blocks.z > 0xffff || threads.x == 0 || threads.x > kMaxThreads ||
      threads.x % 32 != 0 || threads.y != 1 || threads.z != 1 ||
      config.dynamicSmemBytes >
          std::max(runtime().shared_bytes[{current_device, kernel}], kPlainSharedBytes) ||
      (config.numAttrs > 0 && settings().compute_major < 9)) {
    return cudaErrorInvalidConfiguration;
  }
  ++counters().launches;
  counters().overlapping_launches += config.numAttrs;
  if (kernel == settings().idle_kernel) return cudaSuccess;
  return enqueue(config.stream, std::move(grid));
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> thread) {
  return launch_grid(config, kernel, [config, thread = std::move(thread)] {
    const auto call = [](const void* f) { (*static_cast<const std::function<void()>*>(f))(); };
    const GridResult result = run_grid({config.gridDim, config.blockDim.x, config.dynamicSmemBytes,
                                        settings().order, call, &thread});
    counters().barriers += result.barriers;
    if (result.fault != nullptr) set_fault(result.fault);
  });
}

}  // namespace harness

using harness::lock_runtime;
using harness::resolve;
using harness::runtime;

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid launch configuration";
    case cudaErrorNoDevice:
      return "no device";
    case cudaErrorNoKernelImageForDevice:
      return "no kernel image for the device";
    case cudaErrorInvalidDevice:
      return "invalid device";
    case cudaErrorNotReady:
      return "not ready";
    case cudaErrorLaunchFailure:
      return runtime().fault.c_str();
    default:
      return "not allowed during stream capture";
  }
}

cudaError_t cudaGetLastError() { return harness::device_status(); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = harness::settings().devices;
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  *device = harness::current_device;
  return harness::settings().devices > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= harness::settings().devices) return cudaErrorInvalidDevice;
  const auto lock = lock_runtime();
  harness::set_context(&harness::contexts.at(device));
  harness::counters().contexts |= 1U << device;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/) {
  const std::string_view wanted = name;
  *function = nullptr;
  if (wanted == "cuCtxGetCurrent") *function = reinterpret_cast<void*>(harness::get_context);
  if (wanted == "cuCtxSetCurrent") *function = reinterpret_cast<void*>(harness::set_context);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const harness::Settings& settings = harness::settings();
  if (device < 0 || device >= settings.devices) return cudaErrorInvalidDevice;
  *value = 0;
  if (attribute == cudaDevAttrMultiProcessorCount) *value = settings.multiprocessors;
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = settings.compute_major;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const auto lock = lock_runtime();
  if (const cudaError_t error = harness::forbid_capture()) return error;
  ++harness::counters().host_waits;
  // Newest stream first, so that work is not put in order by luck.
  std::for_each(runtime().streams.rbegin(), runtime().streams.rend(),
                [](CUstream_st& stream) { harness::run_until(stream, stream.queued()); });
  return harness::device_status();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const auto lock = lock_runtime();
  *stream = &runtime().streams.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto lock = lock_runtime();
  stream->destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = lock_runtime();
  CUstream_st& target = resolve(stream);
  if (target.capture) return harness::break_capture(target, cudaErrorStreamCaptureUnsupported);
  return harness::wait_for(target, target.queued());
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const auto lock = lock_runtime();
  CUstream_st& target = resolve(stream);
  if (event->stream == nullptr) return cudaSuccess;
  if (event->captured) return cudaErrorCapturedEvent;
  if (target.capture) return harness::break_capture(target, cudaErrorStreamCaptureIsolation);
  return harness::enqueue(stream, [at = *event] { harness::run_until(*at.stream, at.position); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_runtime();
  CUstream_st& target = resolve(stream);
  if (target.destroyed) return cudaErrorInvalidValue;
  *event = {&target, target.queued(), target.capture != nullptr};
  return harness::device_status();
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = lock_runtime();
  if (event->captured) return cudaErrorCapturedEvent;
  if (const cudaError_t error = harness::forbid_capture()) return error;
  if (event->stream != nullptr && event->stream->done < event->position) return cudaErrorNotReady;
  return harness::device_status();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto lock = lock_runtime();
  if (event->captured) return cudaErrorCapturedEvent;
  return harness::wait_for(resolve(event->stream), event->position);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const auto lock = lock_runtime();
  if (stream == nullptr || stream->capture) return cudaErrorStreamCaptureUnsupported;
  stream->capture = std::make_unique<CUgraph_st>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto lock = lock_runtime();
  std::unique_ptr<CUgraph_st> captured = std::move(resolve(stream).capture);
  *graph = captured && !captured->broken ? captured.release() : nullptr;
  return *graph != nullptr ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto lock = lock_runtime();
  *status = resolve(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, harness::capture_mode);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  const auto lock = lock_runtime();
  return harness::enqueue(stream, [all = graph->work] {
    for (const auto& work : all) {
      if (runtime().fault.empty()) work();
    }
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
