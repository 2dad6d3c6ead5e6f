#include "sampling/cuda/host/gpu.h"

#include <cstdlib>
#include <map>
#include <memory>
#include <string_view>

#include "sampling/cuda/host/status.h"
#include "sampling/support/refuse.h"

namespace samedraw::cuda {
namespace {

template <class... Parts>
[[noreturn]] void unavailable(int index, const Parts&... why) {
  cudaGetLastError();
  refuse<DeviceUnavailableError>("device 'cuda:", index, "' is not available: ", why...);
}

void require_present(int index) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    unavailable(index, "there is no NVIDIA driver, or it is too old for CUDA ",
                CUDART_VERSION / 1000);
  }
  if (status != cudaSuccess) unavailable(index, cudaGetErrorString(status));
  if (index < 0 || index >= count) unavailable(index, "the number of visible GPUs is ", count);
}

int attribute(cudaDeviceAttr name, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, index), "describe the device");
  return value;
}

cudaMemPool_t make_pool(int index) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = index;
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "create a memory pool");
  std::uint64_t keep_all = UINT64_MAX;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_all),
        "configure the memory pool");
  return pool;
}

bool overlap_is_wanted() {
  const char* setting = std::getenv("SAMEDRAW_CUDA_OVERLAP");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view value = setting == nullptr || *setting == '\0' ? "1" : setting;
  if (value != "0" && value != "1")
    refuse("SAMEDRAW_CUDA_OVERLAP must be 0 or 1, got '", value, "'");
  return value == "1";
}

std::unique_ptr<Gpu> set_up(int index) {
  const bool overlap = overlap_is_wanted();
  require_present(index);
  const DeviceScope scope(index);
  const RelaxedCaptureScope relaxed;
  auto gpu = std::make_unique<Gpu>();
  gpu->index = index;
  const int multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index);
  try {
    gpu->limits = load_kernels(multiprocessors);
  } catch (const std::runtime_error& error) {
    unavailable(index, error.what(), ". It is sm_",
                attribute(cudaDevAttrComputeCapabilityMajor, index),
                attribute(cudaDevAttrComputeCapabilityMinor, index),
                "; samedraw needs sm_80 or later, and a build whose SAMEDRAW_CUDA_ARCHS covers it");
  }
  gpu->limits.overlap = gpu->limits.overlap && overlap;
  gpu->pool = make_pool(index);
  return gpu;
}

}  // namespace

Gpu& Gpu::open(int index) {
  // Never destroyed: buffers may be dropped during exit, in any order.
  static auto* gpus = new std::map<int, std::unique_ptr<Gpu>>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  std::unique_ptr<Gpu>& gpu = (*gpus)[index];
  if (!gpu) gpu = set_up(index);
  return *gpu;
}

}  // namespace samedraw::cuda
